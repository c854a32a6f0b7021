//! Google Cloud Storage.

use std::env;

use object_store::gcp::{
    GoogleCloudStorage, GoogleCloudStorageBuilder, GoogleConfigKey as Setting,
};

use super::{
    client::{Bucket, client_options, misconfigured, no_retries, settings, variable},
    transport::Transport,
};
use crate::error::Result;

const ADVICE: &str = "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default \
                      login`, or set GCE_METADATA_HOST=metadata.google.internal for the machine's \
                      own account";
/// Where `gcloud` leaves a user's credentials, and where the library looks.
const LOGIN: &str = ".config/gcloud/application_default_credentials.json";

pub fn endpoint() -> Option<String> {
    let with_scheme =
        |host: String| if host.contains("://") { host } else { format!("http://{host}") };
    variable("GOOGLE_BASE_URL").or_else(|| variable("STORAGE_EMULATOR_HOST").map(with_scheme))
}

pub fn connect(bucket: &str) -> Result<Bucket<GoogleCloudStorage>> {
    let mut builder = GoogleCloudStorageBuilder::new().with_client_options(client_options());
    let mut has_credentials = variable("GCE_METADATA_HOST").is_some()
        || env::home_dir().is_some_and(|home| home.join(LOGIN).exists());
    for (key, value) in settings("GOOGLE_") {
        has_credentials |= matches!(
            key,
            Setting::ServiceAccount
                | Setting::ServiceAccountKey
                | Setting::ApplicationCredentials
                | Setting::BearerToken
        );
        builder = builder.with_config(key, value);
    }
    if let Some(url) = endpoint() {
        builder = builder.with_config(Setting::BaseUrl, url.trim_end_matches('/'));
    }
    // Otherwise it would ask the metadata address, which nobody has told it to.
    if !has_credentials {
        builder = builder.with_skip_signature(true);
    }
    let transport = Transport { tries: None, key_tag: Some("Key") };
    let builder = builder.with_bucket_name(bucket).with_retry(no_retries());
    let store = builder.with_http_connector(transport).build().map_err(misconfigured)?;
    Ok(Bucket { store, advice: (!has_credentials).then_some(ADVICE) })
}

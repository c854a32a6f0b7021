//! Azure Blob Storage. A source names the container, and variables the account.

use std::collections::HashMap;

use object_store::azure::{AzureConfigKey as Setting, MicrosoftAzure, MicrosoftAzureBuilder};

use super::{
    client::{Bucket, client_options, misconfigured, no_retries, settings, variable},
    transport::Transport,
};
use crate::error::{Result, usage};

const ADVICE: &str = "set AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN or \
                      AZURE_STORAGE_CONNECTION_STRING, or AZURE_CREDENTIAL_TYPE=managed_identity \
                      for the machine's own identity";

/// From a connection string, the variables of Azure's own command, and the library's. The later win.
fn all_settings() -> HashMap<Setting, String> {
    let text = variable("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
    let parts: HashMap<_, _> = text.split(';').filter_map(|it| it.trim().split_once('=')).collect();
    let part = |name| parts.get(name).map(|&value| value.to_owned());
    let in_cloud = part("AccountName").zip(part("EndpointSuffix"));
    let given = [
        (Setting::AccountName, part("AccountName")),
        (Setting::AccessKey, part("AccountKey")),
        (Setting::SasKey, part("SharedAccessSignature")),
        (Setting::Endpoint, in_cloud.map(|(name, suffix)| format!("https://{name}.blob.{suffix}"))),
        (Setting::Endpoint, part("BlobEndpoint")),
        (Setting::UseEmulator, part("UseDevelopmentStorage")),
        (Setting::AccountName, variable("AZURE_STORAGE_ACCOUNT")),
        (Setting::AccessKey, variable("AZURE_STORAGE_KEY")),
        (Setting::MsiEndpoint, variable("IDENTITY_ENDPOINT")),
    ];
    let given = given.into_iter().filter_map(|(key, value)| Some((key, value?)));
    given.chain(settings("AZURE_")).collect()
}

pub fn endpoint() -> Vec<Option<String>> {
    let mut all = all_settings();
    [Setting::AccountName, Setting::Endpoint].map(|key| all.remove(&key)).into()
}

pub fn connect(container: &str) -> Result<Bucket<MicrosoftAzure>> {
    let all = all_settings();
    let has = |key| all.contains_key(&key);
    let is = |key, value| all.get(&key).is_some_and(|own| own.eq_ignore_ascii_case(value));
    let mut builder = MicrosoftAzureBuilder::new().with_client_options(client_options());
    if !has(Setting::AccountName) && !is(Setting::UseEmulator, "true") {
        if !has(Setting::Endpoint) || has(Setting::AccessKey) {
            return Err(usage!("set AZURE_STORAGE_ACCOUNT to the name of its storage account"));
        }
        // Only a key's signature and the default endpoint have the name in them.
        builder = builder.with_account("");
    }
    let is_application = has(Setting::ClientId)
        && has(Setting::AuthorityId)
        && (has(Setting::ClientSecret) || has(Setting::FederatedTokenFile));
    let has_credentials = is_application
        || [Setting::AccessKey, Setting::SasKey, Setting::Token, Setting::MsiEndpoint].map(has)
            != [false; 4]
        || is(Setting::UseAzureCli, "true")
        || is(Setting::UseEmulator, "true")
        || (has(Setting::CredentialType) && !is(Setting::CredentialType, "auto"));
    for (key, value) in &all {
        builder = builder.with_config(*key, value);
    }
    // Otherwise it would ask the metadata address, which nobody has told it to.
    if !has_credentials {
        builder = builder.with_skip_signature(true);
    }
    let transport = Transport { tries: None, key_tag: Some("Name") };
    let builder = builder.with_container_name(container).with_retry(no_retries());
    let store = builder.with_http_connector(transport).build().map_err(misconfigured)?;
    Ok(Bucket { store, advice: (!has_credentials).then_some(ADVICE) })
}

//! S3, set up from the variables and the profile that AWS's own tools use.

use std::{collections::HashMap, env, fs, path::PathBuf, sync::Arc};

use ini::{Ini, ParseOption};
use object_store::{
    Certificate,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Setting},
};

use super::{
    aws_credentials::{Renewed, Source},
    client::{Bucket, client_options, misconfigured, no_retries, settings, variable},
    transport::Transport,
};
use crate::error::{Result, usage};

const ADVICE: &str = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or \
                      AWS_EC2_METADATA_DISABLED=false for an instance's role";

/// The keys of the profile that `AWS_PROFILE` names. Without that variable there are none.
#[derive(Default)]
pub struct Profile(HashMap<String, String>);

impl Profile {
    pub fn read() -> Result<Self> {
        let Some(name) = variable("AWS_PROFILE") else { return Ok(Self::default()) };
        let in_config = if name == "default" { name.clone() } else { format!("profile {name}") };
        let (mut keys, mut paths, mut is_found) = (HashMap::new(), Vec::new(), false);
        for (named_by, file, section) in [
            ("AWS_CONFIG_FILE", ".aws/config", &in_config),
            ("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials", &name),
        ] {
            let usual = || env::home_dir().unwrap_or_default().join(file);
            let path = variable(named_by).map_or_else(usual, PathBuf::from);
            if path.exists() {
                let literal = ParseOption {
                    enabled_quote: false,
                    enabled_escape: false,
                    ..Default::default()
                };
                let ini = Ini::load_from_file_opt(&path, literal)
                    .map_err(|error| usage!("{}: {error}", path.display()))?;
                for section in ini.section_all(Some(section)) {
                    is_found = true;
                    keys.extend(
                        section.iter().map(|(key, it)| (key.to_lowercase(), it.to_owned())),
                    );
                }
            }
            paths.push(path);
        }
        match is_found {
            true => Ok(Self(keys)),
            false => Err(usage!("AWS_PROFILE names {name:?}, which is in none of {paths:?}")),
        }
    }

    pub fn get(&self, key: &str) -> Option<String> {
        self.0.get(key).filter(|value| !value.is_empty()).cloned()
    }

    /// The variable of that name wins.
    fn setting(&self, key: &str) -> Option<String> {
        variable(&format!("AWS_{}", key.to_uppercase())).or_else(|| self.get(key))
    }
}

pub fn endpoint() -> Vec<Option<String>> {
    ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AWS_PROFILE"].map(variable).into()
}

pub fn connect(bucket: &str) -> Result<Bucket<AmazonS3>> {
    let (profile, mut options) = (Profile::read()?, client_options());
    if let Some(path) = profile.setting("ca_bundle") {
        let refuse =
            |cause: &dyn std::fmt::Display| usage!("AWS_CA_BUNDLE names {path:?}: {cause}");
        let pem = fs::read(&path).map_err(|error| refuse(&error))?;
        let certificates = Certificate::from_pem_bundle(&pem).map_err(|error| refuse(&error))?;
        if certificates.is_empty() {
            return Err(refuse(&"it has no certificate in PEM format"));
        }
        options = certificates.into_iter().fold(options, |all, one| all.with_root_certificate(one));
    }
    let tries = profile.setting("max_attempts").map(|text| {
        let tries = text.parse().ok().filter(|&tries| tries > 0);
        tries.ok_or_else(|| usage!("AWS_MAX_ATTEMPTS is {text:?}, and not a number from 1"))
    });
    let transport = Transport { tries: tries.transpose()?, key_tag: Some("Key") };

    let mut builder = AmazonS3Builder::new().with_client_options(options);
    for (key, value) in settings("AWS_") {
        builder = builder.with_config(key, value);
    }
    for key in
        ["region", "endpoint_url", "role_arn", "role_session_name", "web_identity_token_file"]
    {
        let setting = key.parse().map_err(misconfigured)?;
        if let (None, Some(value)) = (builder.get_config_value(&setting), profile.get(key)) {
            builder = builder.with_config(setting, value);
        }
    }
    let mut advice = None;
    match credentials(&builder, &profile)? {
        Credentials::Library => {}
        Credentials::Own(source) => {
            builder = builder.with_credentials(Arc::new(Renewed::new(source, transport)));
        }
        // Otherwise it would ask the instance metadata address, which nobody has told it to.
        Credentials::None => (builder, advice) = (builder.with_skip_signature(true), Some(ADVICE)),
    }
    let builder = builder.with_bucket_name(bucket).with_retry(no_retries());
    Ok(Bucket {
        store: builder.with_http_connector(transport).build().map_err(misconfigured)?,
        advice,
    })
}

enum Credentials {
    Library,
    Own(Source),
    None,
}

/// In the order in which AWS's tools look for them.
fn credentials(builder: &AmazonS3Builder, profile: &Profile) -> Result<Credentials> {
    let has = |setting| builder.get_config_value(&setting).is_some();
    if has(Setting::AccessKeyId) || has(Setting::SecretAccessKey) {
        return Ok(Credentials::Library);
    }
    if has(Setting::WebIdentityTokenFile) {
        return match has(Setting::RoleArn) {
            true => Ok(Credentials::Library),
            false => Err(usage!("AWS_WEB_IDENTITY_TOKEN_FILE is set, but AWS_ROLE_ARN is not")),
        };
    }
    let foreign = ["role_arn", "sso_session", "sso_start_url", "login_session"];
    if let Some(key) = foreign.into_iter().find(|key| profile.get(key).is_some()) {
        return Err(usage!(
            "the profile has {key}, which only AWS's own tools can follow; name another that has \
             `credential_process = aws configure export-credentials --profile THAT_ONE`"
        ));
    }
    if profile.get("aws_access_key_id").is_some() {
        return Ok(Credentials::Own(Source::Profile));
    }
    if let Some(command) = profile.get("credential_process") {
        return Ok(Credentials::Own(Source::Process(command)));
    }
    if has(Setting::ContainerCredentialsRelativeUri) {
        return Ok(Credentials::Library);
    }
    if let Some(url) = variable("AWS_CONTAINER_CREDENTIALS_FULL_URI") {
        return Source::container(url).map(Credentials::Own);
    }
    let instance = variable("AWS_EC2_METADATA_DISABLED");
    let is_allowed = instance.is_some_and(|disabled| disabled.eq_ignore_ascii_case("false"));
    Ok(if is_allowed { Credentials::Library } else { Credentials::None })
}

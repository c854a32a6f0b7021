//! The sources of AWS credentials that `object_store` lacks.

use std::{
    error::Error,
    fs,
    net::IpAddr,
    process::{Command, Stdio},
    sync::Arc,
};

use async_trait::async_trait;
use chrono::{DateTime, TimeDelta, Utc};
use http::{Request, Uri, header::AUTHORIZATION};
use object_store::{
    CredentialProvider,
    aws::AwsCredential,
    client::{HttpConnector, HttpRequestBody},
};
use serde::Deserialize;
use tokio::sync::Mutex;

use super::{
    aws::Profile,
    client::{client_options, variable},
    transport::Transport,
};
use crate::error::{Result, usage};

/// A request may be tried for this long with one signature.
const MARGIN: TimeDelta = TimeDelta::minutes(10);
/// Tools that renew a profile's keys rewrite its file.
const PROFILE_LIFETIME: TimeDelta = TimeDelta::seconds(10);
/// Those of ECS and EKS.
const CONTAINER_AGENTS: [&str; 3] = ["169.254.170.2", "169.254.170.23", "fd00:ec2::23"];

type Failure = Box<dyn Error + Send + Sync>;

#[derive(Debug)]
pub enum Source {
    /// The keys in the profile.
    Profile,
    /// A profile's `credential_process`.
    Process(String),
    Container(Uri),
}

/// As both a process and a container's agent give them.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Keys {
    access_key_id: String,
    secret_access_key: String,
    #[serde(alias = "SessionToken")]
    token: Option<String>,
    expiration: Option<DateTime<Utc>>,
}

impl Source {
    /// The token goes in the clear only where AWS's tools would send it so.
    pub fn container(url: String) -> Result<Self> {
        let is_safe = |url: &Uri| {
            let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
            url.scheme_str() == Some("https")
                || host == "localhost"
                || CONTAINER_AGENTS.contains(&host)
                || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
        };
        url.parse().ok().filter(is_safe).map(Self::Container).ok_or_else(|| {
            usage!(
                "AWS_CONTAINER_CREDENTIALS_FULL_URI has to use https, or name a loopback address or \
                 the agent of ECS or EKS"
            )
        })
    }

    async fn fetch(&self, transport: Transport) -> Result<Keys, Failure> {
        let (name, json) = match self {
            Self::Profile => return of_profile(),
            Self::Process(command) => ("credential_process", run(command)),
            Self::Container(url) => {
                ("AWS_CONTAINER_CREDENTIALS_FULL_URI", ask(url, transport).await)
            }
        };
        // The parser's message might quote a secret.
        let parse = |json: Vec<u8>| {
            serde_json::from_slice(&json)
                .map_err(|_| "its answer is not JSON with credentials".into())
        };
        json.and_then(parse).map_err(|error| format!("{name}: {error}").into())
    }
}

fn of_profile() -> Result<Keys, Failure> {
    let profile = Profile::read()?;
    let get = |key| profile.get(key).ok_or_else(|| format!("the profile has no {key}"));
    Ok(Keys {
        access_key_id: get("aws_access_key_id")?,
        secret_access_key: get("aws_secret_access_key")?,
        token: profile.get("aws_session_token"),
        expiration: Some(Utc::now() + PROFILE_LIFETIME * 2),
    })
}

fn run(command: &str) -> Result<Vec<u8>, Failure> {
    let words = shlex::split(command).unwrap_or_default();
    let (program, arguments) = words.split_first().ok_or("it is not a command")?;
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output()?;
    match output.status.success() {
        true => Ok(output.stdout),
        false => {
            Err(format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim())
                .into())
        }
    }
}

async fn ask(url: &Uri, transport: Transport) -> Result<Vec<u8>, Failure> {
    let mut request = Request::get(url);
    let in_file = variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE").map(fs::read_to_string);
    if let Some(token) = in_file.transpose()?.or(variable("AWS_CONTAINER_AUTHORIZATION_TOKEN")) {
        request = request.header(AUTHORIZATION, token.trim());
    }
    let client = transport.connect(&client_options())?;
    let answer = client.execute(request.body(HttpRequestBody::empty())?).await?;
    match answer.status().is_success() {
        true => Ok(answer.into_body().bytes().await?.into()),
        false => Err(format!("it answers {}", answer.status()).into()),
    }
}

/// Credentials that are fetched again before they expire.
#[derive(Debug)]
pub struct Renewed {
    source: Source,
    transport: Transport,
    kept: Mutex<Option<Kept>>,
}

#[derive(Debug)]
struct Kept {
    credential: Arc<AwsCredential>,
    renewal: Option<DateTime<Utc>>,
}

impl Renewed {
    pub fn new(source: Source, transport: Transport) -> Self {
        Self { source, transport, kept: Mutex::new(None) }
    }
}

#[async_trait]
impl CredentialProvider for Renewed {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut kept = self.kept.lock().await;
        if let Some(kept) = kept.as_ref().filter(|it| it.renewal.is_none_or(|at| Utc::now() < at)) {
            return Ok(kept.credential.clone());
        }
        let keys = self.source.fetch(self.transport).await;
        let Keys { access_key_id: key_id, secret_access_key: secret_key, token, expiration } =
            keys.map_err(|source| object_store::Error::Generic { store: "S3", source })?;
        let credential = Arc::new(AwsCredential { key_id, secret_key, token });
        let renewal = expiration.map(|end| end - MARGIN.min((end - Utc::now()) / 2));
        *kept = Some(Kept { credential: credential.clone(), renewal });
        Ok(credential)
    }
}

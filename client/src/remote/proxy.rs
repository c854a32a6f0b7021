//! Proxies between a trainer and its replicas. One that balances calls stands for several replicas,
//! which show in that calls on one connection are answered by different servers.

use std::time::Duration;

use http::{Response, StatusCode};
use tonic::{Code, Status, body::Body};

const ANSWERED: &str = "a proxy has answered";
/// A proxy may send some calls to a replica that is down, and the next to one that is not.
const TRIES: usize = 4;
const SAMPLING: Duration = Duration::from_secs(1);

/// Makes a proxy's error page the status of its call, which then does not count as accepted.
pub fn explain(mut response: Response<Body>) -> Response<Body> {
    let code = match response.status() {
        StatusCode::OK => return response,
        _ if response.headers().contains_key(Status::GRPC_STATUS) => return response,
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Code::Unauthenticated,
        StatusCode::NOT_FOUND => Code::Unimplemented,
        _ => Code::Unavailable,
    };
    let status = Status::new(code, format!("{ANSWERED} {}", response.status()));
    status.add_header(response.headers_mut()).expect("the message is plain text");
    response
}

/// Makes a call again if a proxy could not pass it on.
pub async fn persist<T, F>(mut call: impl FnMut() -> F) -> Result<T, Status>
where
    F: Future<Output = Result<T, Status>>,
{
    for _ in 1..TRIES {
        match call().await {
            Err(status) if status.message().starts_with(ANSWERED) => {}
            result => return result,
        }
    }
    call().await
}

/// One answer from each server behind a connection, as far as repeating a call finds them. At least
/// `expected` are looked for.
pub async fn sample<T, F>(
    first: T,
    expected: usize,
    instance: fn(&T) -> u64,
    mut call: impl FnMut() -> F,
) -> Vec<T>
where
    F: Future<Output = Result<tonic::Response<T>, Status>>,
{
    let (mut found, mut in_vain) = (vec![first], 0);
    let search = async {
        while in_vain < 2 * found.len().max(expected) {
            in_vain += 1;
            if let Ok(answer) = call().await.map(tonic::Response::into_inner)
                && found.iter().all(|known| instance(known) != instance(&answer))
            {
                found.push(answer);
                in_vain = 0;
            }
        }
    };
    let _ = tokio::time::timeout(SAMPLING, search).await;
    found
}

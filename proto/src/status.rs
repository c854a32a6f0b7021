//! Failures as gRPC statuses with `google.rpc.Status` details.

use prost::Message;
use prost_types::Any;
use tonic::{Code, Status};

use crate::{
    text::clip,
    v1::{Failure, failure::Kind},
};

const TYPE_PREFIX: &str = "type.googleapis.com/shardfeed.v1.";

/// The limit for each text. A status travels in headers, which peers limit to as little as 8 KiB,
/// and encoding triples its message and adds a third to its details. This keeps it under 4 KiB.
const TEXT_LIMIT: usize = 320;

fn pack(name: &str, message: &impl Message) -> Any {
    Any { type_url: format!("{TYPE_PREFIX}{name}"), value: message.encode_to_vec() }
}

fn shorten<'a>(texts: impl IntoIterator<Item = &'a mut String>) {
    for text in texts {
        clip(text, TEXT_LIMIT);
    }
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        let mut message = failure.to_string().lines().next().unwrap_or_default().to_owned();
        clip(&mut message, TEXT_LIMIT);
        let (code, detail) = match failure.kind {
            Some(Kind::WorkerDied(mut death)) => {
                shorten([&mut death.message, &mut death.stack, &mut death.stderr, &mut death.hint]);
                (Code::Aborted, pack("WorkerDied", &death))
            }
            Some(Kind::SampleError(mut e)) => {
                shorten([&mut e.r#type, &mut e.message, &mut e.traceback, &mut e.hint]);
                (Code::Aborted, pack("SampleError", &e))
            }
            Some(Kind::DatasetError(mut error)) => {
                shorten([&mut error.message]);
                (Code::FailedPrecondition, pack("DatasetError", &error))
            }
            Some(Kind::FingerprintMismatch(mut mismatch)) => {
                shorten([&mut mismatch.expected]);
                (Code::FailedPrecondition, pack("FingerprintMismatch", &mismatch))
            }
            None => return Self::unknown(message),
        };
        let details = tonic_types::Status {
            code: code as i32,
            message: message.clone(),
            details: vec![detail],
        };
        Self::with_details(code, message, details.encode_to_vec().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::WorkerDied;

    #[test]
    fn a_status_with_huge_texts_keeps_its_facts_and_stays_under_4_kib() {
        let huge = "語".repeat(100_000);
        let death = WorkerDied {
            message: huge.clone(),
            stack: huge.clone(),
            stderr: huge.clone(),
            hint: huge,
            dataset: "d".repeat(64),
            host: "h".repeat(64),
            pid: 4182,
            sample: Some(757),
            ..WorkerDied::default()
        };
        let status = Status::from(Failure::from(Kind::WorkerDied(death)));

        let details = tonic_types::Status::decode(status.details()).unwrap().details;
        assert_eq!(details[0].type_url, "type.googleapis.com/shardfeed.v1.WorkerDied");
        let death = WorkerDied::decode(&details[0].value[..]).unwrap();
        assert_eq!((death.pid, death.sample), (4182, Some(757)));

        let response = status.into_http::<()>();
        let size: usize = response.headers().iter().map(|(k, v)| k.as_str().len() + v.len()).sum();
        assert!(size < 4096, "{size}");
    }
}

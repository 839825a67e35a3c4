//! How a request fails: a status, a stable code and a message.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;
use usrun::image::Error as ImageError;
use usrun::{Error, ReviewError};

pub(super) type Outcome<T> = Result<T, Problem>;

/// Why a request failed.
#[derive(Debug, Serialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
pub(super) struct Problem {
    #[serde(skip)]
    status: StatusCode,
    /// One of `invalid`, `unauthenticated`, `forbidden`, `not_found`, `wrong_method`, `too_slow`,
    /// `conflict`, `too_large`, `registry`, `quota`, `internal` and `unavailable`. More may be added.
    code: &'static str,
    /// The cause and the way out, for a person.
    message: String,
    /// For a file operation, the name of Linux's error, such as `EISDIR`.
    #[serde(skip_serializing_if = "Option::is_none")]
    errno: Option<String>,
}

macro_rules! problems {
    ($($code:ident = $status:ident,)*) => {
        impl Problem {
            $(pub(super) fn $code(message: impl ToString) -> Problem {
                let status = StatusCode::$status;
                let code = stringify!($code);
                Problem { status, code, message: message.to_string(), errno: None }
            })*
        }
    };
}

problems! {
    invalid = BAD_REQUEST,
    unauthenticated = UNAUTHORIZED,
    forbidden = FORBIDDEN,
    not_found = NOT_FOUND,
    wrong_method = METHOD_NOT_ALLOWED,
    too_slow = REQUEST_TIMEOUT,
    conflict = CONFLICT,
    too_large = PAYLOAD_TOO_LARGE,
    registry = FAILED_DEPENDENCY,
    quota = TOO_MANY_REQUESTS,
    internal = INTERNAL_SERVER_ERROR,
    unavailable = SERVICE_UNAVAILABLE,
}

impl Problem {
    pub(super) fn with_errno(self, errno: nix::errno::Errno) -> Problem {
        Problem { errno: Some(format!("{errno:?}")), ..self }
    }

    pub(super) fn draining() -> Problem {
        Problem::unavailable("the server is shutting down; try again once it is back")
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Problem {
        match error {
            Error::BadOption(_) => Problem::invalid(error),
            Error::Busy(_) | Error::Review(ReviewError::Conflicts(_)) => Problem::conflict(error),
            // A running sandbox could not do as it was told, or has ended.
            Error::NotJoinable { .. } | Error::Sandbox(_) => Problem::conflict(error),
            Error::Image(ImageError::BadReference(_) | ImageError::Invalid(_)) => {
                Problem::invalid(error)
            }
            Error::Image(ImageError::NotPermitted(_) | ImageError::Unauthorized(_)) => {
                Problem::forbidden(error)
            }
            Error::Image(ImageError::NotFound(_)) => Problem::not_found(error),
            Error::Image(ImageError::InUse(_)) => Problem::conflict(error),
            Error::Image(ImageError::TooLarge(_)) => Problem::quota(error),
            Error::Image(ImageError::Registry(_)) => Problem::registry(error),
            _ => {
                tracing::warn!("{error}");
                Problem::internal(error)
            }
        }
    }
}

impl From<tokio::task::JoinError> for Problem {
    /// A panic aborts the process, so a task can only fail by being cancelled as the runtime shuts
    /// down.
    fn from(_: tokio::task::JoinError) -> Problem {
        Problem::draining()
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}

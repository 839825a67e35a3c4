//! Run any command in an unprivileged sandbox, then review and commit what it changed.

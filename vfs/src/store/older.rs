//! What older versions of the journal stored in another form.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::View;
use crate::bytes_path::as_path;
use crate::view::Rule;

/// A view of version 1, which had no images.
#[derive(Debug, Serialize, Deserialize)]
pub struct HostView {
    project: Vec<u8>,
    shown: BTreeSet<Vec<u8>>,
    passed: BTreeSet<Vec<u8>>,
    private: Vec<(Vec<u8>, u32)>,
    rules: Vec<Rule>,
    root_owner: Option<(u32, u32)>,
}

impl From<HostView> for View {
    fn from(HostView { project, shown, passed, private, rules, root_owner }: HostView) -> View {
        let project = as_path(&project).to_owned();
        View { project, shown, passed, private, rules, root_owner, image: None }
    }
}

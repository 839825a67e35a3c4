//! The table of tools. None commits, and none changes what the sandbox may see or reach.
//!
//! A tool is the type of its arguments, whose comments are what the model reads.

use rmcp::ErrorData;
use rmcp::handler::server::common::schema_for_type;
use rmcp::model::{CallToolRequestParams, Tool, ToolAnnotations};
use schemars::JsonSchema;
use usrun::Sandbox;

use super::answer::{Answer, Failure};
use super::{files, review, shell};

macro_rules! tools {
    ($($name:literal: $arguments:ty, read_only = $read_only:literal;)*) => {
        pub(super) fn list() -> Vec<Tool> {
            vec![$(describe::<$arguments>($name, $read_only)),*]
        }

        pub(super) async fn call(
            sandbox: &Sandbox,
            request: CallToolRequestParams,
        ) -> Result<Answer, ErrorData> {
            let arguments = request.arguments.unwrap_or_default().into();
            match &*request.name {
                $($name => Ok(match serde_json::from_value::<$arguments>(arguments) {
                    Ok(tool) => tool.call(sandbox).await,
                    Err(error) => Err(Failure(format!("the arguments are wrong: {error}"))),
                }),)*
                name => Err(ErrorData::invalid_params(format!("there is no tool {name}"), None)),
            }
        }
    };
}

tools! {
    "run": shell::Run, read_only = false;
    "read_file": files::ReadFile, read_only = true;
    "write_file": files::WriteFile, read_only = false;
    "edit_file": files::EditFile, read_only = false;
    "diff": review::Diff, read_only = true;
    "checkpoint": review::Checkpoint, read_only = false;
    "history": review::History, read_only = true;
    "rewind": review::Rewind, read_only = false;
}

fn describe<T: JsonSchema + 'static>(name: &'static str, read_only: bool) -> Tool {
    let mut schema = (*schema_for_type::<T>()).clone();
    schema.remove("title");
    schema.entry("properties").or_insert_with(|| serde_json::json!({}));
    let description = schema.remove("description").unwrap_or_default();
    let description = description.as_str().unwrap_or_default().replace('\n', " ");
    Tool::new(name, description, schema).annotate(ToolAnnotations::new().read_only(read_only))
}

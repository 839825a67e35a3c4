//! A row of the route table, and the OpenAPI document that the rows make.

use std::sync::Arc;

use axum::Router;
use axum::handler::Handler;
use axum::http::Method;
use axum::routing::{MethodFilter, MethodRouter, on};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use crate::server::problem::Problem;
use crate::server::tenant::Tenant;

pub(super) const JSON: &str = "application/json";
pub(super) const NDJSON: &str = "application/x-ndjson";
pub(super) const BYTES: &str = "application/octet-stream";
pub(super) const TEXT: &str = "text/plain";
pub(super) const PATCH: &str = "text/x-diff";
pub(super) const TAR: &str = "application/x-tar";

/// Schemas are made only when the document is asked for.
type Describe = fn(&mut SchemaGenerator) -> Schema;

pub(super) struct Route {
    method: Method,
    path: &'static str,
    id: &'static str,
    summary: &'static str,
    needs_token: bool,
    /// None where the front answers.
    handler: Option<MethodRouter<Arc<Tenant>>>,
    queries: Vec<Describe>,
    request: Option<(&'static str, Describe)>,
    status: u16,
    response: Option<(&'static str, Describe)>,
}

fn raw(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "string", "format": "binary" })
}

impl Route {
    pub(super) fn new(
        method: Method,
        path: &'static str,
        id: &'static str,
        summary: &'static str,
    ) -> Route {
        let (handler, queries, request, response) = Default::default();
        Route {
            method,
            path,
            id,
            summary,
            needs_token: true,
            handler,
            queries,
            request,
            status: 204,
            response,
        }
    }

    pub(super) fn by<T: 'static>(self, handler: impl Handler<T, Arc<Tenant>>) -> Route {
        let filter = MethodFilter::try_from(self.method.clone()).expect("a standard method");
        Route { handler: Some(on(filter, handler)), ..self }
    }

    pub(super) fn without_token(self) -> Route {
        Route { needs_token: false, ..self }
    }

    /// Each field of `T` is a parameter.
    pub(super) fn query<T: JsonSchema>(mut self) -> Route {
        self.queries.push(T::json_schema);
        self
    }

    pub(super) fn takes<T: JsonSchema>(self) -> Route {
        Route { request: Some((JSON, SchemaGenerator::subschema_for::<T>)), ..self }
    }

    pub(super) fn takes_bytes(self) -> Route {
        Route { request: Some((BYTES, raw)), ..self }
    }

    pub(super) fn gives<T: JsonSchema>(self, status: u16) -> Route {
        Route { status, response: Some((JSON, SchemaGenerator::subschema_for::<T>)), ..self }
    }

    /// The schema is that of one line.
    pub(super) fn gives_lines<T: JsonSchema>(self) -> Route {
        Route { status: 200, response: Some((NDJSON, SchemaGenerator::subschema_for::<T>)), ..self }
    }

    pub(super) fn gives_raw(self, media: &'static str) -> Route {
        Route { status: 200, response: Some((media, raw)), ..self }
    }

    pub(super) fn gives_websocket(self) -> Route {
        Route { status: 101, ..self }
    }

    pub(super) fn add_to(router: Router<Arc<Tenant>>, route: Route) -> Router<Arc<Tenant>> {
        route.handler.into_iter().fold(router, |router, handler| router.route(route.path, handler))
    }

    fn parameters(&self, schemas: &mut SchemaGenerator) -> Vec<Value> {
        let names =
            self.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let in_path = |name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } });
        let mut parameters: Vec<Value> = names.map(in_path).collect();
        for query in self.queries.iter().map(|describe| describe(schemas).to_value()) {
            for (name, schema) in query["properties"].as_object().into_iter().flatten() {
                let required =
                    query["required"].as_array().is_some_and(|all| all.contains(&json!(name)));
                // A query has no null, so an optional parameter is only absent.
                let mut schema = schema.clone();
                if let Some([kind, _null]) = schema["type"].as_array().map(Vec::as_slice) {
                    schema["type"] = kind.clone();
                }
                parameters.push(
                    json!({ "name": name, "in": "query", "required": required, "schema": schema }),
                );
            }
        }
        parameters
    }

    fn operation(&self, schemas: &mut SchemaGenerator) -> Value {
        let problem = json!({ "$ref": "#/components/responses/Problem" });
        let mut operation = json!({
            "operationId": self.id,
            "summary": self.summary,
            "parameters": self.parameters(schemas),
            "responses": { "4XX": problem, "5XX": problem },
        });
        let success = &mut operation["responses"][self.status.to_string()];
        success["description"] = json!(if self.status == 101 { "A WebSocket" } else { "Done" });
        if let Some((media, describe)) = self.response {
            success["content"][media]["schema"] = describe(schemas).into();
        }
        if let Some((media, describe)) = self.request {
            operation["requestBody"]["content"][media]["schema"] = describe(schemas).into();
        }
        if !self.needs_token {
            operation["security"] = json!([]);
        }
        operation
    }
}

pub(super) fn document(routes: &[Route]) -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut schemas = settings.into_generator();
    let mut paths = json!({});
    for route in routes {
        paths[route.path][route.method.as_str().to_lowercase()] = route.operation(&mut schemas);
    }
    let problem = json!({
        "description": "The request failed",
        "content": { JSON: { "schema": schemas.subschema_for::<Problem>() } },
    });
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "usrun",
            "version": "1",
            "description": "Sandboxes with reviewable changes. A JSON body may have 1 MiB, and an \
                absent one counts as `{}`. Later releases may add fields, events and routes.",
        },
        "security": [{ "token": [] }],
        "paths": paths,
        "components": {
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
            "responses": { "Problem": problem },
            "schemas": schemas.take_definitions(true),
        },
    })
}

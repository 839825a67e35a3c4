//! The images that a tenant pulls from registries.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::extract::{LastParam, Object};
use super::{Shared, timestamp};
use crate::server::problem::Outcome;
use crate::server::tenant::RegistryAuth;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Pull {
    /// A reference, in a registry that the operator lists.
    image: String,
    registry_auth: Option<RegistryAuth>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Image {
    /// The digest of its configuration. It names the image wherever a reference does.
    id: String,
    /// The references that it was last pulled as.
    names: Vec<String>,
    /// The bytes of its layers. One that images share counts once against your storage.
    size: u64,
    #[schemars(extend("format" = "date-time"))]
    pulled: String,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct ImageList {
    /// The newest first.
    images: Vec<Image>,
}

fn describe((image, names): (usrun::image::Image, Vec<String>)) -> Image {
    Image { id: image.id, names, size: image.size, pulled: timestamp(image.pulled) }
}

pub(super) async fn list(State(tenant): Shared) -> Outcome<Json<ImageList>> {
    let images = tenant.state.images().list()?.into_iter().map(describe).collect();
    Ok(Json(ImageList { images }))
}

pub(super) async fn pull(
    State(tenant): Shared,
    Object(Pull { image, registry_auth }): Object<Pull>,
) -> Outcome<Json<Image>> {
    let pulled = tenant.pull(&image, registry_auth).await?;
    let listed = tenant.state.images().list()?.into_iter().find(|(one, _)| one.id == pulled.id);
    Ok(Json(describe(listed.unwrap_or((pulled, Vec::new())))))
}

pub(super) async fn delete(
    State(tenant): Shared,
    LastParam(reference): LastParam,
) -> Outcome<StatusCode> {
    tenant.remove_image(&reference).await.map(|()| StatusCode::NO_CONTENT)
}

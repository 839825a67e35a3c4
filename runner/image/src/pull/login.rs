//! Finds the login that Docker or Podman has stored for a registry.

use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};
use oci_client::secrets::RegistryAuth;

use crate::Login;
use crate::source::DOCKER_HUB;

/// What to send to `registry`, and what to tell the user if it is refused. A stored login that
/// cannot be had is no error yet, since the image may be public.
pub(super) fn choose(login: &Login, registry: &str) -> (RegistryAuth, String) {
    let anonymous = |advice: String| (RegistryAuth::Anonymous, advice);
    match login {
        Login::Anonymous => anonymous("give a login".to_owned()),
        Login::Password { user, password } => {
            (RegistryAuth::Basic(user.clone(), password.clone()), "check the login".to_owned())
        }
        Login::Docker => match stored(registry) {
            Ok(DockerCredential::UsernamePassword(user, password)) => (
                RegistryAuth::Basic(user, password),
                format!("run `docker login {registry}` again"),
            ),
            Ok(DockerCredential::IdentityToken(_)) => anonymous(format!(
                "usrun cannot use the identity token that is stored; run `docker login {registry}` \
                 with a password or an access token"
            )),
            // Its output may hold a secret.
            Err(Failure::HelperFailure { helper, .. }) => {
                anonymous(format!("{helper} gave no login; run `docker login {registry}`"))
            }
            Err(failure) if is_absent(&failure) => {
                anonymous(format!("run `docker login {registry}`"))
            }
            Err(failure) => anonymous(format!("the stored login cannot be had: {failure}")),
        },
    }
}

fn stored(registry: &str) -> Result<DockerCredential, Failure> {
    let server = if registry == DOCKER_HUB { "https://index.docker.io/v1/" } else { registry };
    docker_credential::get_credential(server)
        .or_else(|failure| docker_credential::get_podman_credential(registry).map_err(|_| failure))
}

fn is_absent(failure: &Failure) -> bool {
    use Failure::{ConfigNotFound, ConfigReadError, NoCredentialConfigured};
    matches!(failure, NoCredentialConfigured | ConfigNotFound | ConfigReadError)
}

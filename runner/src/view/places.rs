//! The tables behind the default view: what is shown and what is secret.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use review::repository::read_small_file;

/// Folders that start empty and never reach the host, with their modes.
pub(super) const PRIVATE: &[(&str, u32)] = &[
    ("/tmp", 0o1777),
    ("/var/tmp", 0o1777),
    ("/run", 0o755),
    ("/dev", 0o755),
    ("/dev/shm", 0o1777),
];

/// Old names that lead into `/run`. Showing them would show the host's.
pub(super) const LINKS_INTO_RUN: &[&str] = &["/var/run", "/var/lock"];

/// The operating system and its package managers' records. The rest of `/var` is services' data.
#[rustfmt::skip]
pub(super) const SYSTEM: &[&str] = &[
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/opt", "/snap",
    "/nix", "/gnu", "/run/current-system", "/home/linuxbrew",
    "/var/opt",
    "/var/cache/apk", "/var/cache/apt", "/var/cache/debconf", "/var/cache/dnf",
    "/var/cache/fontconfig", "/var/cache/ldconfig", "/var/cache/man",
    "/var/lib/alternatives", "/var/lib/apt", "/var/lib/ca-certificates", "/var/lib/dnf",
    "/var/lib/dpkg", "/var/lib/gems", "/var/lib/ghc", "/var/lib/pacman", "/var/lib/rpm",
    "/var/lib/texmf", "/var/lib/ucf", "/var/lib/xml-core", "/var/log/apt",
];

/// What stays hidden in the system folders, even from a user who could read it.
#[rustfmt::skip]
pub(super) const SYSTEM_SECRETS: &[&str] = &[
    "/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/security/opasswd",
    "/etc/sudoers", "/etc/sudoers.d", "/etc/krb5.keytab", "/etc/sssd", "/etc/credstore",
    "/etc/ssh/ssh_host_dsa_key", "/etc/ssh/ssh_host_ecdsa_key", "/etc/ssh/ssh_host_ed25519_key",
    "/etc/ssh/ssh_host_rsa_key", "/etc/ssl/private", "/etc/pki/tls/private", "/etc/letsencrypt",
    "/etc/NetworkManager/system-connections", "/etc/netplan", "/etc/wpa_supplicant",
    "/etc/wireguard", "/etc/openvpn", "/etc/ipsec.secrets", "/etc/apt/auth.conf",
    "/etc/apt/auth.conf.d", "/etc/docker/certs.d", "/etc/kubernetes", "/etc/rancher",
    "/etc/mysql/debian.cnf", "/etc/secrets", "/run/secrets",
];

/// Places in the home folder that a variable can move.
#[rustfmt::skip]
const MOVABLE: &[(&str, &str)] = &[
    (".cache", "XDG_CACHE_HOME"), (".config", "XDG_CONFIG_HOME"), (".local/share", "XDG_DATA_HOME"),
    (".asdf", "ASDF_DATA_DIR"), (".bun", "BUN_INSTALL"), (".cargo", "CARGO_HOME"),
    (".claude", "CLAUDE_CONFIG_DIR"), (".codex", "CODEX_HOME"), (".docker", "DOCKER_CONFIG"),
    (".gitconfig", "GIT_CONFIG_GLOBAL"), (".gnupg", "GNUPGHOME"), (".gradle", "GRADLE_USER_HOME"),
    (".npmrc", "NPM_CONFIG_USERCONFIG"), (".nvm", "NVM_DIR"), (".pyenv", "PYENV_ROOT"),
    (".rbenv", "RBENV_ROOT"), (".rustup", "RUSTUP_HOME"), (".sdkman", "SDKMAN_DIR"),
    (".volta", "VOLTA_HOME"), (".cache/go-build", "GOCACHE"), (".cache/huggingface", "HF_HOME"),
    (".config/pip/pip.conf", "PIP_CONFIG_FILE"), (".jdks", "JAVA_HOME"),
    (".local/share/pnpm", "PNPM_HOME"), ("go", "GOPATH"), ("go/pkg/mod", "GOMODCACHE"),
    ("miniconda3", "CONDA_PREFIX"), ("sdk/go", "GOROOT"),
    (".npmrc", "npm_config_userconfig"), (".config/go/env", "GOENV"), (".condarc", "CONDARC"),
    (".config/uv/uv.toml", "UV_CONFIG_FILE"), (".cache/uv", "UV_CACHE_DIR"),
    (".local/share/uv/python", "UV_PYTHON_INSTALL_DIR"), (".local/share/mise", "MISE_DATA_DIR"),
    (".cache/pre-commit", "PRE_COMMIT_HOME"), (".virtualenvs", "WORKON_HOME"),
    (".copilot", "COPILOT_HOME"), (".qwen", "QWEN_HOME"), (".pi/agent", "PI_CODING_AGENT_DIR"),
    (".config/gh", "GH_CONFIG_DIR"), (".config/gcloud", "CLOUDSDK_CONFIG"),
    (".azure", "AZURE_CONFIG_DIR"),
];

/// Toolchains, their caches and settings that hold no credential, below the home folder.
#[rustfmt::skip]
pub(super) const HOME_SHOWN: &[&str] = &[
    ".cargo/bin", ".cargo/env", ".cargo/git", ".cargo/registry", ".rustup",
    ".pyenv", ".local/lib", ".cache/pip", ".cache/uv", ".cache/pypoetry", ".local/pipx",
    ".local/share/pipx", ".local/share/uv/python", ".local/share/uv/tools",
    "anaconda3", "miniconda3", "miniforge3", ".conda/envs", ".conda/pkgs",
    ".nvm", ".volta", ".bun", ".deno", ".npm/_cacache", ".npm/_npx", ".cache/node", ".cache/deno",
    ".cache/yarn", ".cache/ms-playwright", ".local/share/fnm", ".local/share/pnpm",
    "go/bin", "go/pkg/mod", "sdk/go", ".cache/go-build",
    ".jdks", ".sdkman", ".m2/repository", ".gradle/caches", ".gradle/jdks", ".gradle/wrapper",
    ".rbenv", ".rvm", ".gem/ruby", ".local/share/gem/ruby",
    ".asdf", ".tool-versions", ".local/share/mise", ".nix-profile",
    ".dotnet/sdk", ".nuget/packages", ".ghcup", ".elan", ".opam", ".cache/ccache",
    ".config/git/attributes", ".config/git/ignore", ".gitignore_global", ".inputrc", ".terminfo",
    ".cache/pre-commit", ".cache/prek", ".config/husky", ".huskyrc",
    ".virtualenvs", ".local/share/virtualenvs", ".local/share/hatch", ".pnpm-store", ".cache/pnpm",
    ".yarn/berry/cache",
];

/// The files by which version managers choose, in the home folder or any other above the project.
#[rustfmt::skip]
pub(super) const VERSION_FILES: &[&str] = &[
    ".go-version", ".java-version", ".node-version", ".nvmrc", ".prototools", ".python-version",
    ".ruby-version", ".terraform-version", ".tool-versions",
];

/// Settings in the system folders that are shown without their credentials.
pub(super) const SYSTEM_SETTINGS: &[&str] =
    &["/etc/environment", "/etc/maven/settings.xml", "/etc/npmrc", "/etc/pip.conf"];

pub(super) const GIT_SETTINGS: [&str; 2] = [".gitconfig", ".config/git/config"];

/// The other settings in the home folder that are shown without their credentials.
#[rustfmt::skip]
pub(super) const HOME_SETTINGS: &[&str] = &[
    ".cargo/config", ".cargo/config.toml", ".config/go/env", ".npmrc",
    ".yarnrc", ".yarnrc.yml", ".config/pip/pip.conf", ".pip/pip.conf", ".config/uv/uv.toml",
    ".condarc", ".m2/settings.xml", ".gradle/gradle.properties", ".config/mise/config.toml",
    ".m2/toolchains.xml", ".gradle/init.gradle", ".gradle/init.gradle.kts", ".bunfig.toml",
    ".config/pnpm/rc", ".gemrc", ".nuget/NuGet/NuGet.Config",
];

/// What stays hidden below the home folder, also when that is the project.
#[rustfmt::skip]
pub(super) const HOME_SECRETS: &[&str] = &[
    ".ssh", ".gnupg", ".pki", ".netrc", ".authinfo", ".password-store", ".vault-token",
    ".Xauthority", ".git-credentials", ".config/git/credentials", ".config/gh", ".config/hub",
    ".config/glab-cli", ".config/github-copilot", ".config/op", ".config/sops", ".config/rclone",
    ".local/share/keyrings", ".local/share/kwalletd", ".local/share/python_keyring",
    ".aws", ".azure", ".oci", ".config/gcloud", ".config/doctl", ".boto", ".s3cfg", ".kube",
    ".docker", ".config/containers/auth.json", ".terraform.d", ".terraformrc", ".pulumi",
    ".pgpass", ".my.cnf", ".pypirc", ".config/pypoetry/auth.toml", ".cargo/credentials",
    ".cargo/credentials.toml", ".gem/credentials", ".bundle/config", ".m2/settings-security.xml",
    ".config/composer/auth.json", ".cache/huggingface/token", ".cache/huggingface/stored_tokens",
    ".claude/.credentials.json", ".claude.json", ".codex/auth.json", ".gemini/oauth_creds.json",
    ".local/share/opencode/auth.json", ".aider.conf.yml", ".aider/oauth-keys.env",
    ".copilot/config.json", ".qwen/oauth_creds.json", ".pi/agent/auth.json",
    ".config/goose/secrets.yaml",
];

/// So do browsers' profiles, histories and usrun's state, which are too large to look into.
#[rustfmt::skip]
pub(super) const HOME_DATA: &[&str] = &[
    ".mozilla", ".thunderbird", ".config/google-chrome", ".config/chromium",
    ".config/BraveSoftware", ".config/microsoft-edge",
    ".bash_history", ".zsh_history", ".local/share/fish/fish_history", ".python_history",
    ".psql_history", ".mysql_history", ".local/state/usrun",
];

/// Variables that name files or folders of credentials, whatever they are called.
#[rustfmt::skip]
pub(super) const SECRET_VARIABLES: &[&str] = &[
    "AWS_CONFIG_FILE", "BOTO_CONFIG", "CREDENTIALS_DIRECTORY", "HISTFILE", "KUBECONFIG", "NETRC",
    "OCI_CLI_CONFIG_FILE", "PASSWORD_STORE_DIR", "PGPASSFILE", "PGSERVICEFILE", "RCLONE_CONFIG",
    "TF_CLI_CONFIG_FILE",
];

/// Variables that name certificate authorities, without which TLS clients fail.
#[rustfmt::skip]
pub(super) const CERTIFICATE_VARIABLES: &[&str] = &[
    "SSL_CERT_FILE", "SSL_CERT_DIR", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS",
    "PIP_CERT", "REQUESTS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "DENO_CERT",
    "GIT_SSL_CAPATH", "NIX_SSL_CERT_FILE", "NPM_CONFIG_CAFILE", "npm_config_cafile",
];

/// The settings that do.
pub(super) const CERTIFICATE_SETTINGS: &[&str] =
    &["cafile", "cainfo", "cert", "httpsCaFilePath", "sslCAInfo", "ssl_ca_cert", "ssl_verify"];

/// Where an entry of these tables lies: at its usual place, and wherever a variable has moved it.
pub(super) fn locate(
    entry: &str,
    home: Option<&Path>,
    variables: &BTreeMap<OsString, OsString>,
) -> impl Iterator<Item = PathBuf> + use<> {
    let moved = MOVABLE.iter().filter_map(|(usual, variable)| {
        let rest = entry.strip_prefix(usual)?;
        let rest = if rest.is_empty() { rest } else { rest.strip_prefix('/')? };
        let moved = Path::new(variables.get(OsStr::new(variable))?);
        moved.is_absolute().then(|| moved.join(rest).components().collect())
    });
    let moved: Vec<PathBuf> = moved.collect();
    home.map(|home| home.join(entry)).into_iter().chain(moved)
}

/// Whether `path` is one of the files in `.ssh` that hold no private key.
pub(super) fn is_public_in_ssh(path: &Path) -> bool {
    let is_named = ["authorized_keys", "config", "known_hosts"].iter().any(|it| path.ends_with(it));
    path.parent().is_some_and(|folder| folder.ends_with(".ssh"))
        && (is_named || path.extension() == Some("pub".as_ref()))
}

/// Whether `path` is a private key, or a folder that has some.
pub(crate) fn is_private_key(path: &Path) -> bool {
    let holds_key = |text: Vec<u8>| memchr::memmem::find(&text, b"PRIVATE KEY").is_some();
    let is_among_keys = path.iter().any(|name| name == ".ssh" || name == ".gnupg")
        || path.starts_with("/etc/ssl/private");
    is_among_keys && !is_public_in_ssh(path) || read_small_file(path).is_some_and(holds_key)
}

/// Whether `path` is named below a system folder.
pub(super) fn is_in_system(path: &Path) -> bool {
    SYSTEM.iter().any(|folder| path.starts_with(folder))
}

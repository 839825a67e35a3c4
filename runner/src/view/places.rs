//! The tables behind the default view: what is shown and what is secret.

use std::path::Path;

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
pub(super) const MOVABLE: &[(&str, &str)] = &[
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
];

/// Settings that are shown unless [`mentions_credential`] finds one in them.
#[rustfmt::skip]
pub(super) const HOME_SETTINGS: &[&str] = &[
    ".gitconfig", ".config/git/config", ".cargo/config.toml", ".config/go/env", ".npmrc",
    ".yarnrc", ".yarnrc.yml", ".config/pip/pip.conf", ".pip/pip.conf", ".config/uv/uv.toml",
    ".condarc", ".m2/settings.xml", ".gradle/gradle.properties", ".config/mise/config.toml",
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
    ".local/share/opencode/auth.json", ".aider.conf.yml",
    ".mozilla", ".thunderbird", ".config/google-chrome", ".config/chromium",
    ".config/BraveSoftware", ".config/microsoft-edge",
    ".bash_history", ".zsh_history", ".local/share/fish/fish_history", ".python_history",
    ".psql_history", ".mysql_history", ".local/state/usrun",
];

/// Variables that name a file of credentials.
pub(super) const SECRET_VARIABLES: &[&str] = &["KUBECONFIG", "NETRC", "PGPASSFILE"];

/// Variables that name certificate authorities, without which TLS clients fail.
#[rustfmt::skip]
pub(super) const CERTIFICATE_VARIABLES: &[&str] = &[
    "SSL_CERT_FILE", "SSL_CERT_DIR", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS",
    "PIP_CERT", "REQUESTS_CA_BUNDLE", "CARGO_HTTP_CAINFO",
];

/// Whether `path` is named below a system folder.
pub(super) fn is_in_system(path: &Path) -> bool {
    SYSTEM.iter().any(|folder| path.starts_with(folder))
}

/// Whether a settings file seems to hold a credential: as a setting's name, or in a URL.
pub(super) fn mentions_credential(settings: &[u8]) -> bool {
    const NAMES: &[&str] =
        &["_auth", "apikey", "api_key", "authident", "extraheader", "pass", "secret", "token"];
    let settings = String::from_utf8_lossy(settings).to_ascii_lowercase();
    settings.lines().any(|line| {
        let name = line.split(['=', '>']).next().unwrap_or_default().trim_start();
        let is_setting = !name.starts_with(['#', ';', '[']);
        let has_url_login = line.split("://").skip(1).any(|rest| {
            let authority = rest.split('/').next().unwrap_or_default();
            authority.rsplit_once('@').is_some_and(|(login, _)| login != "git")
        });
        has_url_login || is_setting && NAMES.iter().any(|word| name.contains(word))
    })
}

#[cfg(test)]
mod tests {
    use super::mentions_credential;

    #[test]
    fn credentials_in_settings_are_noticed() {
        for text in [
            "//registry.example/:_authToken=dummy",
            "[url \"https://dummy@git.example/\"]",
            "[http]\n\textraHeader = Authorization: dummy",
            "<server>\n<password>dummy</password>",
            "npmAuthToken: dummy",
        ] {
            assert!(mentions_credential(text.as_bytes()), "{text}");
        }
    }

    #[test]
    fn an_identity_is_no_credential() {
        let text = "[user]\nname = Al Passmore\nemail = al@example.org\n\
                    [url \"ssh://git@git.example/\"]\n[credential]\nhelper = store\n";
        assert!(!mentions_credential(text.as_bytes()));
    }
}

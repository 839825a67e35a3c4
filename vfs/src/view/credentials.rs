//! Finds credentials by their look, in settings of any format and in variables. No I/O.
//!
//! One pass reads the text as words. A word may be a token, start a URL, or name a value.

use std::ops::Range;

/// A name with one of these as a word stands for a credential.
#[rustfmt::skip]
const SECRET_WORDS: &[&str] = &[
    "AUTH", "AUTHORIZATION", "BEARER", "COOKIE", "CREDS", "DSN", "JWT", "KEY", "KEYS", "PAT", "PW",
    "PWD", "WEBHOOK",
];
/// So does one with a word that ends so, as `PGPASSWORD` does.
#[rustfmt::skip]
const SECRET_ENDINGS: &[&str] = &[
    "ACCESSKEY", "APIKEY", "AUTHIDENT", "CREDENTIAL", "CREDENTIALS", "EXTRAHEADER", "PASS",
    "PASSPHRASE", "PASSWD", "PASSWORD", "PRIVATEKEY", "SECRET", "SECRETKEY", "SECRETS", "TOKEN",
];
const HARMLESS_ENDINGS: &[&str] = &["ASKPASS", "BYPASS", "COMPASS", "PUBLICKEY", "SIGNINGKEY"];

/// How tokens begin that nothing else is mistaken for, and how those begin that a name may too.
#[rustfmt::skip]
const CLEAR_PREFIXES: &[&str] = &[
    "gho_", "ghp_", "ghs_", "ghu_", "github_pat_", "glpat-", "sk_live_", "xoxb-", "xoxp-",
];
const UNCLEAR_PREFIXES: &[&str] = &["AIza", "AKIA", "ASIA", "eyJ", "hf_", "npm_", "pypi-", "sk-"];
const MIN_TOKEN_LENGTH: usize = 20;
/// A token has so many letters and digits in a row, and a name made of words does not.
const MIN_RANDOM_RUN: usize = 16;

/// The addresses whose path is the credential.
const WEBHOOKS: &[&str] = &["hooks.slack.com/", "/api/webhooks/", ".webhook.office.com/"];
/// Switches, methods of logging in, and levels of logging.
#[rustfmt::skip]
const HARMLESS_VALUES: &[&str] = &[
    "true", "false", "yes", "off", "null", "none", "basic", "digest", "ldap", "login", "negotiate",
    "ntlm", "oauth", "plain", "debug", "error", "info", "trace", "warn",
];
/// How far past its start an address is looked at.
const URL_REACH: usize = 256;

/// `text` without its credentials, if it has any. Blanks at the end keep its length.
pub fn redact(text: &[u8]) -> Option<Vec<u8>> {
    let (mut kept, mut from) = (Vec::new(), 0);
    for found in (Scanner { text, ..Scanner::default() }) {
        kept.extend(&text[from..found.start]);
        // TOML and scripts need something after such a sign.
        if kept.ends_with(b" = ") && found.len() > 2 {
            kept.extend(b"\"\"");
        }
        from = found.end;
    }
    if from == 0 {
        return None;
    }
    kept.extend(&text[from..]);
    if !kept.ends_with(b"\n") {
        kept.push(b'\n');
    }
    kept.resize(text.len(), b' ');
    *kept.last_mut()? = b'\n';
    Some(kept)
}

/// Whether [`redact`] would change `text`.
pub fn holds_credential(text: &[u8]) -> bool {
    Scanner { text, ..Scanner::default() }.next().is_some()
}

/// Whether all of `text` looks like a well-known kind of token.
pub fn is_token(text: &[u8]) -> bool {
    let mut prefixes = CLEAR_PREFIXES.iter().chain(UNCLEAR_PREFIXES);
    text.len() >= MIN_TOKEN_LENGTH
        && prefixes.any(|prefix| text.starts_with(prefix.as_bytes()))
        && text.iter().all(|&byte| is_in_word(byte) || byte == b'=')
}

/// Whether a variable of this name holds a credential.
pub fn is_secret_variable(name: &[u8]) -> bool {
    name.split(|byte| !byte.is_ascii_alphabetic()).any(is_secret_word)
}

/// Whether a setting of this name does. It is named by its last word: `auth-type` is no secret.
pub fn is_secret_setting(name: &[u8]) -> bool {
    if ends_with_any(name, HARMLESS_ENDINGS) || name.eq_ignore_ascii_case(b"key") {
        return false;
    } else if !name.iter().any(u8::is_ascii_lowercase) {
        return is_secret_variable(name);
    }
    let last = name.rsplit(|byte| !byte.is_ascii_alphabetic()).find(|word| !word.is_empty());
    let last = last.unwrap_or_default();
    let hump = last.iter().rposition(u8::is_ascii_uppercase).unwrap_or(0);
    is_secret_word(last)
        || is_secret_word(&last[hump..])
        || name == b"sig"
        || name.ends_with(b"sonar.login")
}

fn is_secret_word(word: &[u8]) -> bool {
    SECRET_WORDS.iter().any(|known| word.eq_ignore_ascii_case(known.as_bytes()))
        || ends_with_any(word, SECRET_ENDINGS) && !ends_with_any(word, HARMLESS_ENDINGS)
}

fn ends_with_any(word: &[u8], endings: &[&str]) -> bool {
    let end = |length: usize| &word[word.len().saturating_sub(length)..];
    endings.iter().any(|ending| end(ending.len()).eq_ignore_ascii_case(ending.as_bytes()))
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-' | b'.')
}

fn is_token_in_text(word: &[u8]) -> bool {
    let mut runs = word.split(|byte| !byte.is_ascii_alphanumeric());
    is_token(word)
        && (CLEAR_PREFIXES.iter().any(|prefix| word.starts_with(prefix.as_bytes()))
            || runs.any(|run| run.len() >= MIN_RANDOM_RUN))
}

/// Whether `value` only says which variable or command has the credential.
fn is_reference(value: &[u8]) -> bool {
    match value {
        [b'$', b'{' | b'(', ..] => true,
        [b'$', name @ ..] => !name.iter().any(u8::is_ascii_lowercase),
        _ => false,
    }
}

/// Whether `text` starts as `System.getenv("A")` does.
fn is_call(text: &[u8]) -> bool {
    let name = text.iter().take_while(|&&byte| is_in_word(byte)).count();
    name > 0 && matches!(text[name..], [b'(', b'"' | b'\'' | b')', ..])
}

fn is_harmless(name: &[u8], value: &[u8]) -> bool {
    // Base64 may start with a slash too.
    let is_path = [&b"~/"[..], b"./", b"../"].iter().any(|start| value.starts_with(start))
        || value.starts_with(b"/")
            && (value.contains(&b'.') || !value.iter().any(u8::is_ascii_uppercase));
    is_path && !ends_with_any(name, &["PASSPHRASE", "PASSWD", "PASSWORD"])
        || is_reference(value)
        || value.len() <= 2
        || value.len() <= 4 && value.iter().all(u8::is_ascii_digit)
        || HARMLESS_VALUES.iter().any(|known| value.eq_ignore_ascii_case(known.as_bytes()))
}

/// Yields the places of credentials, in order and none empty.
#[derive(Default)]
struct Scanner<'a> {
    text: &'a [u8],
    at: usize,
    /// Whether this line has had the start of a value. A later one ends at a space.
    is_in_value: bool,
    /// The last `name` or `key` had a credential's name as its value, so the next `value` is one.
    is_value_secret: bool,
    /// In git's `[alias]`, whose names are the user's own.
    is_in_aliases: bool,
}

impl Iterator for Scanner<'_> {
    type Item = Range<usize>;

    fn next(&mut self) -> Option<Range<usize>> {
        while let Some(&byte) = self.text.get(self.at) {
            if !is_in_word(byte) {
                if byte == b'[' && !self.is_in_value {
                    self.is_in_aliases = self.text[self.at..].starts_with(b"[alias]");
                }
                self.is_in_value =
                    byte != b'\n' && (self.is_in_value || matches!(byte, b'=' | b'{' | b'['));
                self.at += 1;
                continue;
            }
            let word = self.at..self.end_of(self.at, |byte| !is_in_word(byte));
            self.at = word.end;
            if let Some(found) = self.credential_at(word).filter(|found| !found.is_empty()) {
                self.at = found.end;
                return Some(found);
            }
        }
        None
    }
}

impl Scanner<'_> {
    fn end_of(&self, from: usize, is_end: impl Fn(u8) -> bool) -> usize {
        let rest = &self.text[from..];
        from + rest.iter().position(|&byte| is_end(byte)).unwrap_or(rest.len())
    }

    fn place_of(&self, from: usize, wanted: &[u8]) -> usize {
        memchr::memmem::find(&self.text[from..], wanted).map_or(self.text.len(), |at| from + at)
    }

    fn after_blanks(&self, from: usize) -> usize {
        self.end_of(from, |byte| !matches!(byte, b' ' | b'\t'))
    }

    fn credential_at(&mut self, word: Range<usize>) -> Option<Range<usize>> {
        let (name, rest) = (&self.text[word.clone()], &self.text[word.end..]);
        if is_token_in_text(name) {
            Some(word)
        } else if name == b"-----BEGIN" {
            let label = word.end..self.end_of(word.end, |byte| matches!(byte, b'-' | b'\n'));
            memchr::memmem::find(&self.text[label], b"PRIVATE KEY")?;
            Some(word.start..self.place_of(word.end, b"-----END"))
        } else if rest.starts_with(b"://") {
            self.in_url(name, word.end + 3)
        } else if name == b"Bearer" {
            let start = self.after_blanks(word.end);
            let token = start..self.end_of(start, |byte| !is_in_word(byte));
            (token.len() >= MIN_RANDOM_RUN).then_some(token)
        } else {
            self.named_by(word)
        }
    }

    fn in_url(&mut self, scheme: &[u8], start: usize) -> Option<Range<usize>> {
        let is_end = |byte: u8| byte.is_ascii_whitespace() || b"\"'<>".contains(&byte);
        let path = self.end_of(start, |byte| byte == b'/' || is_end(byte));
        let near = &self.text[start..self.text.len().min(path + URL_REACH)];
        let url = near.split(|&byte| is_end(byte)).next().unwrap_or(near);
        // What follows a colon and is no port is a password, which may have a slash.
        let host = &url[..path - start];
        let port = host.iter().position(|&byte| byte == b':').map(|at| &host[at + 1..]);
        let is_cut = !host.iter().any(|byte| b"@[".contains(byte))
            && port.is_some_and(|port| !port.iter().all(u8::is_ascii_digit));
        if let Some(length) = if is_cut { url } else { host }.iter().rposition(|&byte| byte == b'@')
        {
            let login = &self.text[start..start + length];
            let password = login.iter().position(|&byte| byte == b':').map(|at| &login[at + 1..]);
            let is_web = scheme.ends_with(b"http") || scheme.ends_with(b"https");
            // A user's name alone is no secret, but a web address may have a token in its place.
            if password.or(is_web.then_some(login)).is_some_and(|it| !is_reference(it)) {
                return Some(start..start + length + 1);
            }
        }
        self.at = path;
        let hook = WEBHOOKS.iter().find_map(|hook| {
            memchr::memmem::find(url, hook.as_bytes()).map(|at| start + at + hook.len())
        });
        // A conda channel has its token there.
        let channel = url[path - start..].strip_prefix(b"/t/").filter(|_| !url.ends_with(b".git"));
        let token = channel.and_then(|rest| Some(&rest[..rest.iter().position(|&it| it == b'/')?]));
        let token = token.filter(|token| !is_reference(token));
        (hook.map(|from| from..start + url.len()))
            .or_else(|| Some(path..path + "/t/".len() + token?.len()))
    }

    /// The value that follows `word`, if that is the name of a credential.
    fn named_by(&mut self, word: Range<usize>) -> Option<Range<usize>> {
        let name = &self.text[word.clone()];
        if name.eq_ignore_ascii_case(b"name") || name.eq_ignore_ascii_case(b"key") {
            let start = self.value_start(&word)?;
            let start = start + usize::from(matches!(self.text.get(start), Some(b'"' | b'\'')));
            let named = start..self.end_of(start, |byte| !is_in_word(byte));
            self.is_value_secret = is_secret_setting(&self.text[named]);
            return None;
        }
        let is_announced = name == b"value" && std::mem::take(&mut self.is_value_secret);
        let is_secret = is_secret_setting(name) && (self.is_in_value || !self.is_in_aliases);
        let start = (is_announced || is_secret).then(|| self.value_start(&word))??;
        if is_call(&self.text[start..]) {
            return None;
        }
        let value = self.value_at(&word, start);
        // A harmless value is skipped whole, so that no text is read twice.
        self.at = value.end;
        (!is_harmless(name, self.text[value.clone()].trim_ascii())).then_some(value)
    }

    fn value_start(&self, word: &Range<usize>) -> Option<usize> {
        let before = word.start.checked_sub(1).map(|at| self.text[at]);
        let is_quoted = matches!(self.text.get(word.end), Some(b'"' | b'\''));
        let name_end = word.end + usize::from(is_quoted);
        let next = self.after_blanks(name_end);
        match self.text[next..] {
            [b'=', b'=', ..] => None,
            [b'>', ..] if before == Some(b'<') => Some(next + 1),
            [b':', b'\n', ..] | [b':', b'\r', b'\n', ..] => {
                let line = self.place_of(next, b"\n") + 1;
                Some(self.after_blanks(line)).filter(|&at| at > line && self.is_last_word(at))
            }
            [b'=', ..] | [b':', b' ' | b'"' | b'\'', ..] => Some(self.after_blanks(next + 1)),
            [b':', ..] if before.is_none_or(|byte| b"\n\"'".contains(&byte)) => Some(next + 1),
            // Groovy, Yarn, Java's properties and a command's options have only a space.
            [b'"' | b'\'', ..] if next > name_end && before != Some(b'[') => Some(next),
            [first, ..] if next > name_end && first != b'-' => {
                let starts_line = matches!(before, None | Some(b'\n' | b':'));
                let is_option = self.text[word.start..].starts_with(b"--");
                (is_option || starts_line && self.is_last_word(next)).then_some(next)
            }
            _ => None,
        }
    }

    /// Whether one word fills the line from `start`, and is not the name of something nested.
    fn is_last_word(&self, start: usize) -> bool {
        let end = self.end_of(start, |byte| byte.is_ascii_whitespace());
        matches!(self.text.get(self.after_blanks(end)), None | Some(b'\n' | b'\r'))
            && self.text[start..end].last().is_some_and(|last| !b":{".contains(last))
    }

    fn value_at(&self, word: &Range<usize>, start: usize) -> Range<usize> {
        let is_line_end = |byte| matches!(byte, b'\n' | b'\r');
        match self.text[start..] {
            _ if self.text[start - 1] == b'>' => start..self.place_of(start, b"</"),
            [quote @ (b'"' | b'\''), second, third, ..] if [second, third] == [quote; 2] => {
                start + 3..self.place_of(start + 3, &[quote; 3])
            }
            [quote @ (b'"' | b'\''), ..] => {
                start + 1..self.unescaped(start + 1, |byte| byte == quote || is_line_end(byte))
            }
            [b'[', ..] => start + 1..self.place_of(start, b"]"),
            [b'{', ..] => start..start,
            [b'|' | b'>', ..] => start..self.block_end(word.start, start),
            _ if !self.is_in_value && !self.text[word.start..].starts_with(b"-") => {
                start..self.unescaped(start, is_line_end)
            }
            _ => {
                // A header's value is a scheme, a space and the credential.
                let has_scheme = ends_with_any(&self.text[word.clone()], &["authorization"]);
                let is_end = |byte: u8| {
                    byte.is_ascii_whitespace() && !(has_scheme && byte == b' ')
                        || b";&,\"'}\\".contains(&byte)
                };
                start..self.end_of(start, is_end)
            }
        }
    }

    /// The first end that no backslash comes before.
    fn unescaped(&self, mut from: usize, is_end: impl Fn(u8) -> bool) -> usize {
        loop {
            from = self.end_of(from, |byte| byte == b'\\' || is_end(byte));
            match self.text[from..] {
                [b'\\', b'\r', b'\n', ..] => from += 3,
                [b'\\', _, ..] => from += 2,
                [b'\\'] => return from + 1,
                _ => return from,
            }
        }
    }

    /// Where a YAML block ends: at a line that is indented no further than its name.
    fn block_end(&self, name: usize, start: usize) -> usize {
        let indent = self.text[..name].iter().rev().take_while(|&&byte| byte == b' ').count();
        let mut end = self.place_of(start, b"\n");
        while end < self.text.len() && self.after_blanks(end + 1) - (end + 1) > indent {
            end = self.place_of(end + 1, b"\n");
        }
        end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each `«»` encloses what must go.
    const SETTINGS: &[&str] = &[
        "registry=https://r.test/\n//r.test/:_authToken=«dummy»\r\nalways-auth=true\n",
        "# //r.test/:_authToken=«dummy»\n",
        "\"//r.test/:_authToken\" \"«dummy»\"\n",
        "[remote \"origin\"]\n\turl = https://«me:dummy@»git.test/t/r.git\n",
        "[url \"https://«dummy@»git.test/\"]\n\tinsteadOf = ssh://git@git.test/\n",
        "[http]\n\textraHeader = «AUTHORIZATION: basic dummy»\n",
        "[credential]\n\thelper = \"!f() { echo password=«dummy»; }; f\"\n",
        "[alias]\n\tup = !tool --api-key «dummy» -H 'Authorization: «Basic dummy»'\n",
        "<server><id>a</id><password>«dummy»</password></server>\n",
        "<name>Private-Token</name>\n<value>«dummy»</value>\n<value>kept</value>\n",
        "<add key=\"ClearTextPassword\" value=\"«dummy»\" />\n",
        "gpr.user=me\ngpr.key=«dummy»\nstorePassword=«dum\\\n  my»\n",
        "anything=«ghp_dummydummydummydummy»\n",
        "channels: [https://conda.test«/t/dummy»/org]\n",
        "npmAuthToken: «|\n  dummy»\nnodeLinker: pnp\n",
        "r = { index = \"x\", token = \"«du\\\"mmy»\" }\nsecret = '''«\ndummy\n»'''\n",
        "{\"env\": {\"OPENAI_KEY_2\": \"«dummy»\"}, \"url\": \"https://a.test/?sig=«dummy»&b=1\"}\n",
        "export API_TOKEN=«dummy»\ndotenv\n",
        "pem=\"«-----BEGIN RSA PRIVATE KEY-----\ndummy\n»-----END RSA PRIVATE KEY-----\"\n",
        "notify=https://hooks.slack.com/«services/T0/B0/dummy»\n",
        "credentials { username 'me'; password '«dummy»' }\n",
        "nexusPassword «dummy»\nsystemProp.sonar.login=«dummy»\n_auth \"«dummy»\"\n",
        "npmAuthToken:\n  «dummy»\nauth:\n  type: basic\nkeys:\n  nested:\n",
        "<password>«/dummy4»</password> https://«me:dum/my@»a.test/ https://a.test:8/@b\n",
        "[alias]\n\tpw = push --force-with-lease\n[sendemail]\nsmtpAuth = LOGIN\nsmtpPass = «dummy»\n",
        "credentials { password = System.getenv(\"A\") }\nCACHE_KEY=\"v1\"\n# token goes here\n",
        "[credential \"https://a.test\"]\n\tusername = me\n",
        "[user]\nname = Al Passmore\nemail = al@example.org\nsigningKey = 0A1B2C3D4E5F\n",
        "[core]\naskPass = ssh-askpass\n[http]\nsslKey = ~/a.pem\n[credential]\nhelper = store\n",
        "[branch \"sk-fix-the-long-name-of-it\"]\nremote = origin\n",
        "//r.test/:_authToken=${NPM_TOKEN}\nauth-type=legacy\nurl=https://me:${TOKEN}@a.test\n",
        "/home/auth:node_modules/.bin:/usr/bin\n",
    ];

    #[test]
    fn only_the_credentials_go() {
        for marked in SETTINGS {
            let text = marked.replace(['«', '»'], "");
            let kept: String =
                marked.replace(" = «", " = \"\"«").split(['«', '»']).step_by(2).collect();
            let redacted = redact(text.as_bytes());
            assert_eq!(redacted.is_some(), kept != text, "{marked}");
            let Some(redacted) = redacted else { continue };
            assert_eq!(String::from_utf8_lossy(&redacted).trim_end(), kept.trim_end());
            assert_eq!(redacted.len(), text.len());
            assert_eq!(redact(&redacted), None, "{marked}");
        }
    }

    #[test]
    fn text_that_is_cut_anywhere_keeps_its_length() {
        for text in SETTINGS.iter().map(|marked| marked.replace(['«', '»'], "")) {
            let cuts = (0..text.len()).map(|at| text.as_bytes().split_at(at));
            for part in cuts.flat_map(<[_; 2]>::from) {
                assert!(redact(part).is_none_or(|redacted| redacted.len() == part.len()));
            }
        }
    }
}

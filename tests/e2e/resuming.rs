//! An overlay keeps the settings that it was made with.

use usrun::spec::Key;
use usrun::{Sandbox, Setting, Spec, State};

use crate::harness::{Execute, Host, User};

scenarios!(
    what_a_run_hid_stays_hidden,
    denials_and_requirements_stay,
    allowances_and_limits_are_each_runs_own,
    a_run_that_did_not_start_adds_nothing,
    no_credential_is_recorded,
    unreadable_settings_stop_a_run_but_lose_no_work,
);

const IN_SCRATCH_HOME: &str = "USRUN_TEST_IN_SCRATCH_HOME";

fn what_a_run_hid_stays_hidden(host: &Host) {
    host.native("git init -q; mkdir api; touch api/{notes,code} key.pem later").ok();
    let options = ["--name", "work", "--hide", "notes", "--hide", "*.pem"];
    let mut first = host.sandboxed_command(&options, "touch new");
    first.current_dir(host.project.join("api")).run().ok();
    let look = |options: &[&str]| host.sandboxed(options, "echo * api/*");
    let second = look(&["--name", "work", "--hide", "later", "--show", "key.pem"]);
    let expected = "api api/code api/new\n";
    assert_eq!(second.says("work keeps 2 restrictions").ok(), expected);

    host.usrun(&["fork", "work", "fork"]).ok();
    assert_eq!(look(&["--name", "fork"]).says("fork keeps 3 restrictions").ok(), expected);
    host.usrun(&["commit", "work"]).ok();
    host.usrun(&["undo"]).ok();
    assert_eq!(look(&["--name", "work"]).ok(), expected);

    host.usrun(&["discard", "work"]).ok();
    assert_eq!(look(&["--name", "work"]).ok(), "api key.pem later api/code api/notes\n");
}

fn denials_and_requirements_stay(host: &Host) {
    host.write("strict.toml", "require.landlock = true\nnetwork.deny = ['shut.test']");
    host.sandboxed(&["--name", "work", "--policy", "strict.toml"], "true").ok();
    let options = ["--name", "work", "--add-host", "shut.test:127.0.0.1", "--allow-net", "*.test"];
    host.sandboxed(&options, "getent hosts shut.test").exits(2).says("--deny-net shut.test");
    let shown = host.usrun(&["policy", "show", "--name", "work"]).ok();
    assert!(shown.contains("# overlay work: ") && shown.contains("strict.toml:2"), "{shown}");
    let mut without = host.sandboxed_command(&options, "true");
    without.env("USRUN_WITHOUT", "landlock").run().exits(125).says("requires Landlock");
}

fn allowances_and_limits_are_each_runs_own(host: &Host) {
    host.write(host.home.join("notes"), "");
    let options = ["--name", "work", "--show", "~/notes", "--env", "A=1", "--pids", "2"];
    host.sandboxed(&options, "test -e ~/notes").ok();
    let script = "test ! -e ~/notes && echo a$A | cat | cat | cat";
    assert_eq!(host.sandboxed(&["--name", "work"], script).ok(), "a\n");
}

fn a_run_that_did_not_start_adds_nothing(host: &Host) {
    host.write("strict.toml", "require.landlock = true");
    let run =
        |options| host.sandboxed_command(options, "true").env("USRUN_WITHOUT", "landlock").run();
    run(&["--name", "work"]).ok();
    run(&["--name", "work", "--policy", "strict.toml"]).exits(125).says("requires Landlock");
    run(&["--name", "work"]).ok();
}

fn no_credential_is_recorded(host: &Host) {
    let options = "--name work --env SET=dummy-set --env PASSED_KEY --secret API_KEY@a.test \
                   --allow-net https://ada:dummy-password@b.test/repository";
    let mut run = host.sandboxed_command(&options.split(' ').collect::<Vec<_>>(), "true");
    run.env("PASSED_KEY", "dummy-passed").env("API_KEY", "dummy-secret-value").run().ok();
    let recorded = host.read(host.state.join("overlays/work/spec.json")).unwrap();
    for name in ["SET", "PASSED_KEY", "API_KEY@a.test", "b.test"] {
        assert!(recorded.contains(name), "{recorded}");
    }
    assert!(!recorded.contains("dummy"), "{recorded}");
}

fn unreadable_settings_stop_a_run_but_lose_no_work(host: &Host) {
    host.sandboxed(&["--name", "work", "--hide", "*.pem"], "touch file").ok();
    let record = host.state.join("overlays/work/spec.json");
    for (text, message) in [("", "remove this file"), (r#"{"version":2}"#, "a newer usrun")] {
        host.write(&record, text);
        host.sandboxed(&["--name", "work"], "true").exits(125).says("spec.json").says(message);
        assert_eq!(host.usrun(&["status"]).ok(), "A\tfile\n");
    }
    std::fs::remove_file(record).unwrap();
    host.sandboxed(&["--name", "work"], "test -e file").ok();
}

#[test]
fn todays_policy_narrows_the_settings_or_stands_in_for_them() -> usrun::Result<()> {
    if std::env::var_os(IN_SCRATCH_HOME).is_some() {
        return check_settings(&State::from_env()?);
    }
    let host = Host::new(User::Invoking);
    let options = ["--name", "work", "--allow-net", "a.test", "--memory", "2G", "--pids", "50"];
    host.sandboxed(&options, "true").ok();
    host.usrun(&["fork", "work", "fork"]).ok();
    host.write("usrun.toml", "files.hide = 'x'\nnetwork.allow = 'b.test'\nlimits.memory = '1G'");
    host.usrun(&["policy", "trust"]).ok();
    // The library reads the policy in its own process's home folder, so this test runs itself.
    let mut again = host.command(std::env::current_exe().unwrap());
    again.args(["--exact", std::thread::current().name().unwrap()]).env(IN_SCRATCH_HOME, "1");
    assert!(again.run().ok().contains("1 passed"));
    Ok(())
}

fn check_settings(state: &State) -> usrun::Result<()> {
    let has = |spec: &Spec, settings: &[(Key, &str)]| -> Vec<bool> {
        settings.iter().map(|(key, text)| spec.contains(&key.parse(text).unwrap())).collect()
    };
    let always = [(Key::Name, "fork"), (Key::Hide, "x"), (Key::Memory, "1G")];
    let either = [(Key::AllowNet, "a.test"), (Key::Pids, "50"), (Key::AllowNet, "b.test")];

    let recorded = state.overlay("fork")?.spec()?;
    assert_eq!(has(&recorded, &always), [true; 3]);
    assert_eq!(has(&recorded, &either), [true, true, false]);

    std::fs::remove_file(state.path().join("overlays/fork/spec.json")).unwrap();
    let rebuilt = state.overlay("fork")?.spec()?;
    assert_eq!(has(&rebuilt, &always), [true; 3]);
    assert_eq!(has(&rebuilt, &either), [false, false, true]);
    Ok(())
}

#[tokio::test]
async fn the_library_keeps_restrictions_unless_it_is_a_service() -> usrun::Result<()> {
    let host = Host::new(User::Invoking);
    host.native("git init -q; echo text > notes").ok();
    for is_anonymous in [false, true] {
        let builder = || -> usrun::Result<_> {
            let builder = Sandbox::builder().sentry(host.usrun_binary());
            let builder = builder.state(State::open(&host.state)?).working_folder(&host.project);
            Ok(if is_anonymous { builder.anonymous() } else { builder }.name("work"))
        };
        drop(builder()?.hide("notes").start().await?.stop().await);
        let sandbox = builder()?.start().await?;
        assert_eq!(sandbox.read_file("notes", 10).await.is_ok(), is_anonymous);
        let overlay = sandbox.stop().await.overlay;
        assert!(overlay.restrictions()?.settings().map(Setting::text).eq(["notes"]));
        overlay.discard()?;
    }
    Ok(())
}

use std::io::Write;
use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};
use tar::{EntryType, Header};
use tempfile::TempDir;
use vfs::view::{Override, Overrides};

use super::*;

/// A tar of entries such as `file=text`, `folder/`, `symlink->target` and `link=>target`. The paths
/// are written as they are.
fn tar(entries: &[&str]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for entry in entries {
        let forms =
            [("->", EntryType::Symlink), ("=>", EntryType::Link), ("=", EntryType::Regular)];
        let form = forms.iter().find_map(|(mark, kind)| Some((entry.split_once(mark)?, *kind)));
        let ((path, rest), kind) = form.unwrap_or(((entry, ""), EntryType::Directory));
        let (content, target) = if kind.is_file() { (rest, "") } else { ("", rest) };
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(content.len() as u64);
        header.set_cksum();
        tar.append(&header, content.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// A layout and a store.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Scratch {
        let scratch = Scratch(TempDir::new_in("/dev/shm").unwrap());
        fs::create_dir_all(scratch.path("layout/blobs/sha256")).unwrap();
        scratch
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn store(&self) -> Store {
        Store::new(self.path("store"))
    }

    fn blob_path(&self, bytes: &[u8]) -> PathBuf {
        self.path(&format!("layout/blobs/{}", digest::of(bytes).replace(':', "/")))
    }

    fn blob(&self, bytes: &[u8]) -> Value {
        fs::write(self.blob_path(bytes), bytes).unwrap();
        json!({ "mediaType": "any/type", "digest": digest::of(bytes), "size": bytes.len() })
    }

    /// Adds an image whose layers are `pack`ed, and returns its descriptor.
    fn image(&self, user: &str, tars: &[Vec<u8>], pack: impl Fn(&[u8]) -> Vec<u8>) -> Value {
        let layers = Vec::from_iter(tars.iter().map(|tar| self.blob(&pack(tar))));
        let config = self.blob(config(user, tars).as_bytes());
        let manifest = json!({ "schemaVersion": 2, "config": config, "layers": layers });
        self.blob(manifest.to_string().as_bytes())
    }

    fn index(&self, manifests: &[Value]) -> &Scratch {
        let index = json!({ "schemaVersion": 2, "manifests": manifests });
        fs::write(self.path("layout/index.json"), index.to_string()).unwrap();
        self
    }

    fn pull_from(&self, prefix: &str, name: &str, options: &PullOptions) -> Result<Image> {
        let source = format!("{prefix}:{}", self.path(name).display()).parse().unwrap();
        self.store().pull(&source, options, &mut |_| ControlFlow::Continue(()))
    }

    fn pull(&self) -> Result<Image> {
        self.pull_from("oci", "layout", &PullOptions::default())
    }

    fn pull_tars(&self, tars: &[Vec<u8>]) -> Result<Image> {
        self.index(&[self.image("", tars, gzip)]).pull()
    }

    /// Checks that a pull has failed for `reason`, and left nothing.
    fn assert_refused(&self, pulled: Result<Image>, reason: &str) {
        let message = pulled.unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
        for folder in ["store/layers", "store/trees", "store/partial"] {
            let files = self.path(folder).read_dir().into_iter().flatten().flatten();
            let mut left = Vec::from_iter(files.map(|file| file.path()));
            left.retain(|path| path.extension().is_none_or(|it| it != "lock"));
            assert_eq!(left, [""; 0].map(PathBuf::from));
        }
    }
}

fn config(user: &str, tars: &[Vec<u8>]) -> String {
    let digests = Vec::from_iter(tars.iter().map(|tar| digest::of(tar)));
    let rootfs = json!({ "type": "layers", "diff_ids": digests });
    let architecture = oci_spec::image::Arch::default();
    json!({ "os": "linux", "architecture": architecture, "config": { "User": user }, "rootfs": rootfs })
        .to_string()
}

/// The files below `top` as [`tar`] takes them, sorted. A folder shows only if it is empty.
fn listing(top: &Path) -> String {
    let (mut found, mut pending) = (Vec::new(), vec![top.to_owned()]);
    while let Some(path) = pending.pop() {
        let name = path.strip_prefix(top).unwrap().display();
        if let Ok(target) = path.read_link() {
            found.push(format!("{name}->{}", target.display()));
        } else if let Ok(entries) = path.read_dir() {
            let before = pending.len();
            pending.extend(entries.map(|entry| entry.unwrap().path()));
            found.extend((pending.len() == before).then(|| format!("{name}/")));
        } else {
            found.push(format!("{name}={}", fs::read_to_string(&path).unwrap()));
        }
    }
    found.sort();
    found.join(" ")
}

fn tree_of(layers: &[&[&str]]) -> String {
    let scratch = Scratch::new();
    listing(&scratch.pull_tars(&Vec::from_iter(layers.iter().map(|it| tar(it)))).unwrap().rootfs)
}

#[test]
fn whiteouts_remove_only_what_is_lower() {
    let lower: &[&str] = &["a/old=1", "a/b/old=1", "gone/deep=1", "kept=1"];
    let rest = "gone/deep=1 kept=1";
    assert_eq!(tree_of(&[lower, &[".wh.gone=", "a/.wh.b=", "no/.wh.x="]]), "a/old=1 kept=1");
    for upper in [
        &["a/.wh..wh..opq=", "a/b/new=2"][..],
        &["a/b/new=2", "a/.wh..wh..opq="],
        &["a/b/new=2", ".wh.a="],
        &[".wh.a=", "a/b/new=2", "a/b/.wh.new="],
    ] {
        assert_eq!(tree_of(&[lower, upper]), format!("a/b/new=2 {rest}"), "{upper:?}");
    }
}

#[test]
fn an_entry_replaces_anything_but_a_folder_by_a_folder() {
    let lower: &[&str] = &["a/x=1", "b=1", "c->a", "d/x=1", "e->a"];
    let upper: &[&str] = &["b/", "c/", "d=2", "e=2", "./a/"];
    assert_eq!(tree_of(&[lower, upper]), "a/x=1 b/ c/ d=2 e=2");
}

#[test]
fn no_path_leads_out_of_the_tree() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("outside")).unwrap();
    fs::write(scratch.path("outside/file"), "mine").unwrap();
    let outside = scratch.path("outside").display().to_string();
    let links = tar(&[&format!("absolute->{outside}"), "up->../../../../outside"]);
    let writes =
        tar(&["absolute/a=1", "up/b=2", "../../../../outside/c=3", "up/.wh.file=", ".wh..."]);
    let tree = listing(&scratch.pull_tars(&[links.clone(), writes]).unwrap().rootfs);
    assert!(tree.contains(&format!("{}/a=1 outside/b=2 outside/c=3", &outside[1..])), "{tree}");
    for target in ["up/file", &format!("{outside}/file"), "../../../../outside/file"] {
        let pulled = scratch.pull_tars(&[links.clone(), tar(&[&format!("link=>{target}")])]);
        assert!(pulled.unwrap_err().to_string().contains("hard link to no file"));
    }
    assert_eq!(listing(outside.as_ref()), "file=mine");
}

#[test]
fn a_hard_link_keeps_its_content_when_the_other_name_is_replaced() {
    let scratch = Scratch::new();
    let layers = [tar(&["a=1", "b=>a"]), tar(&["c=>/b", "a=2"])];
    let rootfs = scratch.pull_tars(&layers).unwrap().rootfs;
    assert_eq!(listing(&rootfs), "a=2 b=1 c=1");
    let inode = |name| rootfs.join(name).metadata().unwrap().ino();
    assert_eq!(inode("b"), inode("c"));
    let files = Overrides::read(&rootfs).unwrap().unwrap().files;
    assert_eq!((files.len(), files[&b"/b"[..]].links), (2, 2));
}

#[test]
fn zstd_may_have_many_frames_and_a_tar_no_padding() {
    let zstd = |tar: &[u8]| {
        let level = ruzstd::encoding::CompressionLevel::Fastest;
        let frames = tar.chunks(700).map(|part| ruzstd::encoding::compress_to_vec(part, level));
        Vec::from_iter(frames).join(&b"\x50\x2a\x4d\x18\x02\0\0\0no"[..])
    };
    let scratch = Scratch::new();
    let layers = [tar(&["a=1", "b=2"]), tar(&["c=3"])[..513].to_vec()];
    let image = scratch.index(&[scratch.image("", &layers, zstd)]).pull().unwrap();
    assert_eq!(listing(&image.rootfs), "a=1 b=2 c=3");
}

#[test]
fn the_tag_and_then_the_platform_choose_the_image() {
    let scratch = Scratch::new();
    let of = |architecture: &str, file| {
        let mut image = scratch.image("", &[tar(&[file])], gzip);
        image["platform"] = json!({ "os": "linux", "architecture": architecture });
        image
    };
    let tagged = |tag: &str, manifests: Value| {
        let index = json!({ "schemaVersion": 2, "manifests": manifests });
        let mut index = scratch.blob(index.to_string().as_bytes());
        index["annotations"] = json!({ "org.opencontainers.image.ref.name": tag });
        index
    };
    let own = oci_spec::image::Arch::default().to_string();
    let both = tagged("both", json!([of("s390x", "other=1"), of(&own, "own=1")]));
    scratch.index(&[tagged("foreign", json!([of("s390x", "other=1")])), both]);
    let pull = |name| scratch.pull_from("oci", name, &PullOptions::default());
    scratch.assert_refused(pull("layout"), "has the tags [foreign, both]");
    scratch.assert_refused(pull("layout:foreign"), "there is only [linux/s390x]");
    assert_eq!(listing(&pull("layout:both").unwrap().rootfs), "own=1");
}

#[test]
fn both_kinds_of_archive_are_read() {
    let (scratch, options) = (Scratch::new(), PullOptions::default());
    let layers = [tar(&["a=1"]), tar(&["a=2"]), tar(&["a=1"])];
    scratch.index(&[scratch.image("", &layers[..2], gzip)]);
    let pack = |name: &str| {
        let mut archive = tar::Builder::new(File::create(scratch.path(name)).unwrap());
        archive.follow_symlinks(false);
        archive.append_dir_all(".", scratch.path("layout")).unwrap();
    };
    pack("oci.tar");
    let image = scratch.pull_from("oci-archive", "oci.tar", &options).unwrap();
    assert_eq!(listing(&image.rootfs), "a=2");

    let saved = json!([{ "Config": "c", "RepoTags": ["app:1"], "Layers": ["0", "1", "blobs/2"] }]);
    fs::write(scratch.path("layout/manifest.json"), saved.to_string()).unwrap();
    fs::write(scratch.path("layout/c"), config("", &layers)).unwrap();
    (0..2).for_each(|it| fs::write(scratch.path(&format!("layout/{it}")), &layers[it]).unwrap());
    std::os::unix::fs::symlink("../0", scratch.path("layout/blobs/2")).unwrap();
    pack("docker.tar");
    let image =
        scratch.pull_from("docker-archive", "docker.tar:docker.io/app:1", &options).unwrap();
    assert_eq!(listing(&image.rootfs), "a=1");
    let wrong = scratch.pull_from("docker-archive", "oci.tar", &options).unwrap_err();
    assert!(wrong.to_string().contains("lacks manifest.json"));
}

#[test]
fn every_digest_is_checked() {
    let layers = [tar(&["a=1"])];
    let other = tar(&["a=2"]);
    for (original, forged) in [
        (gzip(&layers[0]), gzip(&other)),
        (config("", &layers).into(), config("1", &layers).into()),
    ] {
        let scratch = Scratch::new();
        scratch.index(&[scratch.image("", &layers, gzip)]);
        fs::write(scratch.blob_path(&original), forged).unwrap();
        scratch.assert_refused(scratch.pull(), &format!("digest {}", digest::of(&original)));
    }
    // Otherwise one image could put its layer in the place of another's.
    let scratch = Scratch::new();
    let pulled = scratch.index(&[scratch.image("", &layers, |_| gzip(&other))]).pull();
    scratch.assert_refused(pulled, &format!("digest {}", digest::of(&layers[0])));
}

#[test]
fn an_image_past_a_limit_or_with_a_bad_entry_leaves_nothing() {
    let scratch = Scratch::new();
    let options = PullOptions { max_size: 40_000, ..PullOptions::default() };
    let large = |name| tar(&[&format!("{name}={}", "0".repeat(30_000))]);
    scratch.index(&[scratch.image("", &[large("a"), large("b")], gzip)]);
    scratch.assert_refused(scratch.pull_from("oci", "layout", &options), "limit of 40000");

    let mut long_name = tar::Builder::new(Vec::new());
    let mut header = Header::new_gnu();
    header.set_size(0);
    long_name.append_data(&mut header, "a".repeat(2 << 20), &[][..]).unwrap();
    let deep = "a/".repeat(45);
    for (layer, reason) in [
        (long_name.into_inner().unwrap(), "too long"),
        (tar(&["a->b", "b->a", "a/c=1"]), "too many symlinks"),
        (tar(&["a=1", "a/b=2"]), "leads through a file"),
        (
            tar(&[&format!("1->{deep}"), &format!("1/2->{deep}"), &format!("1/2/{deep}")]),
            "too deep",
        ),
        (tar(&[".=1"]), "must be a folder"),
        (large("a")[..9000].to_vec(), "no tar"),
        (vec![7; 2000], "no tar"),
    ] {
        scratch.assert_refused(scratch.pull_tars(&[layer]), reason);
    }
}

#[test]
fn a_shared_layer_counts_once_and_so_does_what_a_cancelled_pull_has_left() {
    const LAYER: u64 = 1 << 20;
    let scratch = Scratch::new();
    let large = |name| tar(&[&format!("{name}={}", "0".repeat(1 << 20))]);
    scratch.pull_tars(&[large("a")]).unwrap();
    scratch.pull_tars(&[large("a"), tar(&["b=1"])]).unwrap();
    assert_eq!(scratch.store().size() / LAYER, 1);

    scratch.index(&[scratch.image("", &[large("c"), large("d")], gzip)]);
    let source = format!("oci:{}", scratch.path("layout").display()).parse().unwrap();
    let pulled = scratch.store().pull(&source, &PullOptions::default(), &mut |at| match at.layer {
        1 => ControlFlow::Continue(()),
        _ => ControlFlow::Break(()),
    });
    assert!(matches!(pulled, Err(Error::Cancelled)));
    assert_eq!(scratch.store().size() / LAYER, 2);
    assert_eq!(scratch.store().prune(|_| false).unwrap(), 0);
    assert_eq!(scratch.store().size() / LAYER, 1);
}

#[test]
fn the_user_is_looked_up_in_the_image() {
    let scratch = Scratch::new();
    let files = ["etc->real", "real/passwd=app:x:7:8::/app:\n", "real/group=more:x:9:app\n"];
    let pull = |user| scratch.index(&[scratch.image(user, &[tar(&files)], gzip)]).pull();
    scratch.assert_refused(pull("nobody"), "USER is nobody");
    for (named, uid, groups) in [
        ("app", 7, &[8, 9][..]),
        ("7", 7, &[8, 9]),
        ("app:more", 7, &[9]),
        ("5:6", 5, &[6]),
        ("", 0, &[0]),
    ] {
        let user = pull(named).unwrap().user;
        assert_eq!((user.uid, user.gid, &user.groups[..]), (uid, groups[0], groups), "{named}");
        assert_eq!(user.home.as_deref(), (uid == 7).then_some("/app"));
    }
}

#[test]
fn a_list_of_registries_rules_out_all_else() {
    let options = PullOptions::only_from(["Docker.io", "a.test:5000"]);
    let check = |text: &str| options.check(&text.parse().unwrap()).is_ok();
    assert!(check("debian") && check("a.test:5000/app"));
    for text in ["a.test/app", "a.test:5000.b.test/app", "oci:/images", "docker-archive:file"] {
        assert!(!check(text), "{text}");
    }
    let scratch = Scratch::new();
    scratch.index(&[scratch.image("", &[], gzip)]);
    scratch.assert_refused(scratch.pull_from("oci", "layout", &options), "permitted");
}

/// Writes the records of a store in version 1, and returns its image's name.
fn write_version_1(store: &Path) -> Source {
    let name = "a.test/app:1".parse().unwrap();
    let tree = store.join("trees").join("1".repeat(64));
    let layer = store.join("layers").join("2".repeat(64));
    for (path, bytes) in [
        (Store::new(store).name_path(&name), &include_bytes!("version-1/name.json")[..]),
        (tree.join("image.json"), include_bytes!("version-1/image.json")),
        (tree.join("rootfs.usrun-overrides"), include_bytes!("version-1/overrides")),
        (layer.join("index"), include_bytes!("version-1/index")),
    ] {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    name
}

#[test]
fn version_1_is_read_and_a_newer_one_refused() {
    let scratch = Scratch::new();
    let name = write_version_1(&scratch.path("store"));
    let image = scratch.store().require(&name).unwrap();
    assert_eq!((image.user.uid, image.working_folder.as_deref()), (7, Some("/app")));
    let overrides = Overrides::read(&image.rootfs).unwrap().unwrap();
    assert_eq!(
        overrides.files[&b"/a"[..]],
        Override { owner: (7, 8), permissions: 0o4755, links: 2 }
    );
    let layer = scratch.path("store/layers").join(digits(&image.layers[0].0).unwrap());
    let entries = Index::read(&layer).unwrap().entries;
    assert!(matches!(&entries[1].kind, layer::Kind::HardLink(target) if target == b"a"));

    let tree = image.rootfs.parent().unwrap();
    fs::write(tree.join("image.json"), r#"{"version":2,"other":[]}"#).unwrap();
    fs::write(tree.join("rootfs.usrun-overrides"), b"usrun-overrides\x02").unwrap();
    fs::write(layer.join("index"), [2]).unwrap();
    for message in [
        scratch.store().list().unwrap_err().to_string(),
        Overrides::read(&image.rootfs).unwrap_err().to_string(),
        Index::read(&layer).err().unwrap().to_string(),
    ] {
        assert!(message.contains("upgrade usrun"), "{message}");
    }
}

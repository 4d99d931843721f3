import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.tasks.data import create_files, create_tar, read_directory, read_samples, write_numbered


def get_imported_modules(*arguments):
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "streamshard", *arguments], capture_output=True)
    assert result.returncode == 0
    return {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}


def test_help_imports_no_library_and_write_does_not_import_torch(tmp_path):
    assert not get_imported_modules("--help") & {"numpy", "torch", "fsspec", "tqdm"}
    modules = get_imported_modules("write", create_files(tmp_path / "in", ["1.jpg"]), tmp_path / "t-%d.tar")
    assert "numpy" in modules and not modules & {"torch", "webdataset"}


@pytest.mark.parametrize("command", ["write", "index", "verify", "info", "ls", "extract", "view", "plan"])
def test_each_command_has_help(cli, command):
    result = cli(f"{command} --help")
    assert result.status == 0 and result.out.startswith(f"usage: streamshard {command}")


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("", "COMMAND"),
        ("wirte in t-%d.tar", "invalid choice"),
        ("write nowhere t-%d.tar", "nowhere does not exist"),
        ("write in t.tar", "%06d"),
        ("write in t-%s.tar", "decimal"),
        ("write in t-%d.tar --max-size big", "500MB"),
        ("write in t-%d.tar --max-count 0", "at least 1"),
        ("write in t-%d.tar --where cls=1", "--where does not apply"),
        ("write in in/1.jpg/t-%d.tar", "1.jpg"),
        ("write in in t-%d.tar", "one directory"),
        ("write empty t-%d.tar", "no samples; 1 left out: no extension"),
        ("write a.xlsx t-%d.tar", "Save it as .csv"),
        ("write a.csv t-%d.tar --encoding klingon", "klingon"),
        ("write in nosuch://bucket/t-%d.tar", "nosuch"),
        ("info none-*.tar", "matches no shard"),
        ("info a.csv", "a.csv"),
        ("info a.tar --storage-options {", "JSON object"),
        ("index pipe:true", "is a command"),
        ("ls missing.tar", "missing.tar does not exist"),
        ("extract a.tar b.tar", "last argument"),
        ("view a.tar -o a.tar", ".html"),
    ],
)
def test_invalid_command_prints_one_line_error(cli, tmp_path, line, expected_text):
    create_files(tmp_path, ["in/1.jpg", "empty/Makefile", "a.xlsx", "a.csv"])
    result = cli(line)
    assert result.status and result.err.count("\n") == 1 and expected_text in result.err


def test_version_matches_installed_package(cli):
    assert cli("--version").out == f"streamshard {version('streamshard')}\n"


def test_unknown_option_refers_to_subcommand_help(cli):
    result = cli("ls data --limt 2")
    assert result.status == 2 and "--limt" in result.err and "`streamshard ls --help`" in result.err


def test_write_reports_progress_and_skipped_files(cli, tmp_path):
    create_files(tmp_path, ["in/a/1.jpg", "in/a/notes", "in/b/1.jpg", "in/b/2.jpg"])
    result = cli("write in out/t-%03d.tar --max-size 5KiB --progress")
    assert result.out == "Wrote 3 samples of 2 classes to 2 shards, 8.19 kB.\n"
    assert "Writing: 100%" in result.err and "Left out 1 (no extension): a/notes" in result.err
    assert cli("write in again/t-%d.tar --json").json["left_out"] == {"no extension": ["a/notes"]}


def test_write_forwards_table_and_shard_options(cli, tmp_path):
    create_files(tmp_path, {"1.jpg": "one", "t.csv": "file|label|caption\n1.jpg|1|a\n1.jpg|2|b\n1.jpg|3|c\n"})
    assert cli("write t.csv a/%d.tar --paths file --rename label=cls --rename caption=txt --compress zst").status == 0
    assert cli("write a b/%d.tar --where cls=1 --where cls=3 --fields txt,jpg --no-shuffle").status == 0
    assert sorted(s["txt"] + s["jpg"] for s in read_samples(tmp_path / "b").values() if len(s) == 2) == [
        b"aone",
        b"cone",
    ]


@pytest.mark.parametrize("name", ["t-%d.tar", "t-%d.tar.gz"])
def test_info_and_ls_describe_the_shards(cli, tmp_path, name):
    write_numbered(tmp_path / name, 40, shuffle=False)
    info = cli("info . --json").json
    assert [(s["samples"], s["indexed"]) for s in info["shards"]] == [(n, name.endswith("tar")) for n in (30, 10)]
    assert info["fields"]["txt"] == {"samples": 40, "bytes": 10 * 6 + 30 * 7}
    assert info["bytes"] == sum((tmp_path / (name % n)).stat().st_size for n in (0, 1))
    text = cli("info . --each").out
    assert text.startswith("40 samples in 2 shards") and name % 1 in text
    listed = {sample["key"]: sample["fields"] for sample in cli("ls . --json").json}
    assert listed == {key: {f: len(data) for f, data in s.items()} for key, s in read_samples(tmp_path).items()}
    assert cli("ls . --limit 1").out == f"{name % 0}  00000  cls:1 json:13 txt:6\n"


def test_control_characters_in_names_are_escaped(cli, tmp_path):
    create_tar(tmp_path / "a.tar", {"a\x1b[2J\n\udcff.t\x07xt": b""})
    assert cli("ls a.tar").out == "a.tar  a\\x1b[2J\\n\\udcff  t\\x07xt:0\n"
    assert "\x07" not in cli("info a.tar").out
    assert cli("ls a.tar --json").json[0]["key"] == "a\x1b[2J\n\udcff"


def test_ls_exits_silently_on_broken_pipe(tmp_path):
    write_numbered(tmp_path / "t-%d.tar", 5000, max_count=5000)
    result = subprocess.run(
        ["sh", "-c", '"$0" -m streamshard ls "$1" | head -1', sys.executable, tmp_path], capture_output=True
    )
    assert result.stdout.count(b"\n") == 1 and result.stderr == b""


def test_verify_and_index_exit_with_1_on_damaged_shard(cli, tmp_path):
    write_numbered(tmp_path / "t-%d.tar")
    assert cli("verify .")[:2] == (0, "No fault in 100 samples of 4 shards (4 with an index, and so with checksums).\n")
    (tmp_path / "t-1.tar").write_bytes(b"")
    result = cli("verify . --json")
    assert result.status == 1 and {error["shard"] for error in result.json["faults"]} == {str(tmp_path / "t-1.tar")}
    result = cli("index .")
    assert result.status == 1 and "t-1.tar" in result.err and result.out == "Indexed 70 samples in 3 shards.\n"


@pytest.mark.parametrize("name", ["t-%d.tar", "t-%d.tar.gz"])
def test_extract_writes_selected_keys_and_fields(cli, tmp_path, name):
    write_numbered(tmp_path / "in" / name, 40)
    assert cli("extract in all --json").json == {"samples": 40, "files": 120, "faults": []}
    members = {
        f"{key}.{f}": data for key, sample in read_samples(tmp_path / "in").items() for f, data in sample.items()
    }
    assert read_directory(tmp_path / "all") == members
    result = cli("extract in some --key 00007 --key 00033 --key typo --fields txt")
    assert read_directory(tmp_path / "some") == {"00007.txt": b"text 7", "00033.txt": b"text 33"}
    assert result.status == 1 and "'typo'" in result.err


def test_failed_extract_creates_no_directory(cli, tmp_path):
    write_numbered(tmp_path / "in" / "a-%d.tar", 3)
    assert cli("extract absent out").status == 1
    result = cli("extract in out --fields text")
    assert result.status == 1 and "'text'" in result.err and not (tmp_path / "out").exists()
    assert cli("extract in out --fields .TXT --json").json["files"] == 3


def test_extract_stays_in_output_directory_and_overwrites_only_on_request(cli, tmp_path):
    outside = create_files(tmp_path / "outside", {"kept.txt": "kept"})
    create_files(tmp_path / "out", {"old.txt": "old"})
    (tmp_path / "out/door").symlink_to(outside)
    (tmp_path / "out/link.txt").symlink_to(outside / "kept.txt")
    names = [
        "../outside/a.txt",
        f"{outside}/b.txt",
        "x/../../outside/c.txt",
        "door/d.txt",
        "link.txt",
        "old.txt",
        "ok/e.txt",
    ]
    create_tar(tmp_path / "a.tar", dict.fromkeys(names, b"new"))
    result = cli("extract a.tar out --json")
    assert result.status == 1 and len(result.json["faults"]) == 6 and (tmp_path / "out/old.txt").read_text() == "old"
    assert cli("extract a.tar out --overwrite --json").json["files"] == 3
    assert read_directory(outside) == {"kept.txt": b"kept"} and (tmp_path / "out/old.txt").read_text() == "new"

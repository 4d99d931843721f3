"""S3's endpoints, regions, credentials, certificates and error codes, against a loopback server."""

import json
import multiprocessing
import re
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote, urlsplit

import fsspec
import pytest

from streamshard.errors import MissingShardError, ShardError
from streamshard.storage.signing import get_signer
from streamshard.storage.store import Storage
from tests.servers import HttpServer, Response
from tests.storage.conftest import DATA, advance_clock

KEYS = {"key": "KEY0", "secret": "dummy"}


@pytest.fixture(autouse=True)
def bucket_directory(server, tmp_path, monkeypatch):
    """The server has `s3://b/a.tar`. Without keys, credentials can only come from the file `tmp_path / "aws"`."""
    (server.directory / "b").mkdir()
    (server.directory / "a.tar").rename(server.directory / "b" / "a.tar")
    monkeypatch.delenv("AWS_DEFAULT_REGION", raising=False)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws"))


@pytest.fixture
def storage(server):
    return Storage({"endpoint_url": server.url})


def get_access_keys(server):
    return [re.search(r"Credential=(\w+)", request.query)[1] for request in server.requests]


def create_error_response(status, code, elements=""):
    body = f"<Error><Code>{code}</Code>{elements}</Error>".encode()
    return Response(status, body, {"Content-Type": "application/xml"})


@pytest.mark.parametrize("options", [KEYS, {"anon": True}])
@pytest.mark.parametrize(
    ("bucket", "expected_host"),
    [("data", "data.s3.eu-south-1.amazonaws.com"), ("my.data", "s3.eu-south-1.amazonaws.com")],
)
def test_urls_are_signed_for_regional_endpoint(options, bucket, expected_host):
    signer = get_signer(options, "eu-south-1", was_rejected=False)  # Signing sends no request.
    assert urlsplit(signer.sign_url("get_object", {"Bucket": bucket, "Key": "a.tar"})).netloc == expected_host


WRONG_REGION_RESPONSES = {
    "header": Response(301, headers={"x-amz-bucket-region": "eu-west-3"}),
    "temporary redirect": Response(307, headers={"x-amz-bucket-region": "eu-west-3", "Location": "/elsewhere"}),
    "element": create_error_response(400, "AuthorizationQueryParametersError", "<Region>eu-west-3</Region>"),
    "message": create_error_response(400, "AuthorizationQueryParametersError", "is wrong; expecting 'eu-west-3'"),
    "endpoint": create_error_response(301, "PermanentRedirect", "<Endpoint>b.s3-eu-west-3.amazonaws.com</Endpoint>"),
    "head-bucket": create_error_response(400, "IllegalLocationConstraintException"),
}


@pytest.mark.parametrize("case", WRONG_REGION_RESPONSES)
def test_request_is_signed_again_for_bucket_region(server, case):
    bucket = f"eu-west-3-{case.replace(' ', '-')}"

    def require_region(request):
        if request.method == "HEAD":
            return Response(400, headers={"x-amz-bucket-region": "eu-west-3"})
        if "/eu-west-3/s3/" not in unquote(request.query):
            return WRONG_REGION_RESPONSES[case]
        return server.directory / "b" / "a.tar"

    server.intercept = require_region
    storage = Storage({"endpoint_url": server.url, **KEYS})
    assert [storage.open(f"s3://{bucket}/a.tar").read(0, 5) for _ in range(2)] == [DATA[:5]] * 2
    expected_methods = ["GET", "HEAD", "GET", "GET"] if case == "head-bucket" else ["GET"] * 3
    assert [request.method for request in server.requests] == expected_methods


def test_anonymous_requests_are_unsigned(server):
    assert Storage({"endpoint_url": server.url, "anon": True}).open("s3://b/a.tar").read(0, 5) == DATA[:5]
    assert not server.requests[0].query


@pytest.mark.parametrize("extra_options", [{}, {"requester_pays": True}], ids=["presigned", "s3fs"])
@pytest.mark.parametrize(("status", "code"), [(403, "InvalidObjectState"), (400, "ExpiredToken")])
def test_error_reports_s3_error_code(server, status, code, extra_options):
    response = create_error_response(status, code, "<SignatureProvided>hush</SignatureProvided>")
    server.intercept = lambda request: response if request.method == "GET" else None
    with pytest.raises(ShardError, match=code) as caught:
        Storage({"endpoint_url": server.url, **KEYS, **extra_options}, retries=0).open("s3://b/a.tar").read(0, 1)
    assert "hush" not in str(caught.value)


def test_error_code_is_read_from_chunked_body(server):
    body = create_error_response(404, "NoSuchBucket").body
    headers = {"Content-Length": None, "Transfer-Encoding": "chunked"}
    server.intercept = lambda request: Response(404, b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body), headers)
    for _ in range(2):  # The second request reuses the connection.
        with pytest.raises(MissingShardError, match="NoSuchBucket"):
            Storage({"endpoint_url": server.url, **KEYS}).open("s3://b/a.tar").read(0, 1)


@pytest.mark.parametrize("setting", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "config file"])
def test_configured_ca_bundle_is_trusted(server, tmp_path, monkeypatch, certificate, tls_context, setting):
    if setting == "config file":
        (tmp_path / "config").write_text(f"[default]\nca_bundle = {certificate}\n")
    else:
        monkeypatch.setenv(setting, certificate)
    with HttpServer(server.directory, tls=tls_context) as tls_server:
        assert Storage({"endpoint_url": tls_server.url, **KEYS}).open("s3://b/a.tar").read(0, 5) == DATA[:5]


def test_missing_ca_bundle_is_named(server, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "absent.pem"))
    with pytest.raises(ShardError, match=r"absent\.pem cannot be loaded"):
        Storage({"endpoint_url": server.url.replace("http", "https"), **KEYS}).open("s3://b/a.tar").read(0, 1)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("lifetime_minutes", "expected_worker_key"), [(60, "KEY1"), (15.9, "KEY2")])
def test_workers_use_parent_credentials_until_near_expiry(
    server, storage, tmp_path, lifetime_minutes, expected_worker_key
):
    def issue_credentials(key, minutes):
        expiry = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()
        credentials = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "dummy", "Expiration": expiry}
        (tmp_path / "issued").write_text(json.dumps(credentials))

    (tmp_path / "aws").write_text(f"[default]\ncredential_process = cat {tmp_path / 'issued'}\n")
    issue_credentials("KEY1", lifetime_minutes)
    storage.open("s3://b/a.tar").read(0, 1)
    issue_credentials("KEY2", 60)
    worker = multiprocessing.get_context("fork").Process(target=storage.open("s3://b/a.tar").read, args=(0, 1))
    worker.start()
    worker.join(30)
    assert get_access_keys(server) == ["KEY1", expected_worker_key]


def test_credentials_renewed_in_their_file_are_reloaded(server, storage, tmp_path, monkeypatch):
    blob = storage.open("s3://b/a.tar")
    with pytest.raises(ShardError, match="anon"):
        blob.read(0, 1)
    (tmp_path / "aws").write_text("[default]\naws_access_key_id = KEY1\naws_secret_access_key = dummy\n")
    blob.read(0, 1)
    (tmp_path / "aws").write_text("[default]\naws_access_key_id = KEY2\naws_secret_access_key = dummy\n")
    advance_clock(monkeypatch, 60)
    server.fail(400)  # S3's status for an expired token.
    assert storage.open("s3://b/a.tar").read(0, 5) == DATA[:5]
    server.fail(403)
    with pytest.raises(ShardError, match="forbidden"):
        storage.open("s3://b/a.tar").read(0, 5)
    assert get_access_keys(server) == ["KEY1", "KEY1", "KEY2", "KEY2"]


def test_misplaced_option_is_reported(storage):
    with pytest.raises(ShardError, match="aws_access_key_id"):
        Storage(storage.options | {"anon": True, "aws_access_key_id": "KEY1"}).open("s3://b/a.tar").read(0, 5)


def test_fsspec_configuration_applies(server, storage, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "KEY3", "secret": "dummy"})
    assert storage.open("s3://b/a.tar").read(0, 5) == DATA[:5]
    assert get_access_keys(server) == ["KEY3"]

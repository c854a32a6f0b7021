"""Where each store's credentials come from."""

import datetime
import json
import re
import shlex
import sys

import mock_stores
import pytest
import s3
import shardfeed
from formats import ids, inspect, read, write
from harness import wait_until
from uploads import put_parts, refusal


@pytest.fixture
def metadata(use):
    """Stands in for the metadata addresses, none of which may be asked."""
    with mock_stores.Web() as server:
        use(AWS_METADATA_ENDPOINT=server.address, GCE_METADATA_IP=f"127.0.0.1:{server.port}")
        use(GCE_METADATA_ROOT=f"127.0.0.1:{server.port}")
        yield server
        assert server.requests == []


@pytest.fixture
def keyless(mock, use, metadata):
    use(AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="", AWS_EC2_METADATA_DISABLED="")
    put_parts(mock, "set", 2)
    return mock


def signers(store):
    """The keys that have signed requests since the last call, with their regions."""
    headers = [request.headers.get("authorization", "") for request in store.requests]
    store.requests.clear()
    return {re.sub(r".*Credential=(.*?)/\d+/(.*?)/.*", r"\1 \2", header) for header in headers}


def in_seconds(seconds):
    now = datetime.datetime.now(datetime.timezone.utc)
    return (now + datetime.timedelta(seconds=seconds)).isoformat()


def test_empty_keys_sign_nothing_and_a_profile_needs_its_variable(keyless, tmp_path):
    write(tmp_path / ".aws/credentials", "[default]\naws_access_key_id=a\naws_secret_access_key=b")
    assert inspect(f"{keyless.url}/set")["samples"] == 20
    assert signers(keyless) == {""}
    keyless.fault = lambda request: "denied"
    assert "AWS_PROFILE" in refusal(f"{keyless.url}/set")


@pytest.mark.parametrize("token_in", ["TOKEN", "TOKEN_FILE"])
def test_a_containers_credentials_are_fetched_and_renewed(keyless, use, tmp_path, token_in):
    key = {"AccessKeyId": "first", "SecretAccessKey": s3.SECRET, "Token": "session"}

    def issue(request):
        if request.headers.get("authorization") != "let-me-in":
            return 401, {}
        return 200, {**key, "Expiration": in_seconds(1)}

    keyless.issuers["/agent"] = issue
    use(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{keyless.address}/agent")
    assert "401" in refusal(f"{keyless.url}/set")
    token = "let-me-in" if token_in == "TOKEN" else write(tmp_path / "token", "let-me-in\n")
    use(**{f"AWS_CONTAINER_AUTHORIZATION_{token_in}": token}, SHARDFEED_CACHE_DIR="none")
    files = shardfeed.Files(f"{keyless.url}/set", shuffle_window=1)
    assert ids(files[0][None]) == [0]
    assert {request.headers["x-amz-security-token"] for request in keyless.requests} == {"session"}
    assert signers(keyless) == {"first us-east-1"}

    key["AccessKeyId"] = "second"
    wait_until(lambda: [files[10], files[0]] and signers(keyless) == {"second us-east-1"})


def test_a_containers_token_is_not_sent_far_in_the_clear(keyless, use):
    # It is refused for its form, and no request is made.
    use(AWS_CONTAINER_CREDENTIALS_FULL_URI="ftp://agent.invalid/keys")
    assert "https" in refusal(f"{keyless.url}/set")


def test_a_profile_gives_keys_a_region_and_an_endpoint(keyless, use, tmp_path):
    answer = json.dumps({"Version": 1, "AccessKeyId": "made", "SecretAccessKey": s3.SECRET})
    command = shlex.join([sys.executable, "-c", f"print({answer!r})"])
    common = f"region = eu-west-3\r\nendpoint_url = {keyless.address}\r\n"
    write(
        tmp_path / ".aws/config",
        f"# mine\r\n[profile work]\r\n{common}s3 =\r\n  max_concurrent_requests = 20\r\n"
        f"[profile tool]\r\n{common}credential_process = {command}\r\n"
        "[profile sso]\r\nsso_session = company\r\n",
    )
    write(
        tmp_path / ".aws/credentials", "[work]\naws_access_key_id=kept\naws_secret_access_key=b/+="
    )
    use(AWS_REGION="", AWS_ENDPOINT_URL="")
    for profile, signer in ("work", "kept"), ("tool", "made"):
        use(AWS_PROFILE=profile)
        assert ids(read(f"{keyless.url}/set")) == list(range(20))
        assert signers(keyless) == {f"{signer} eu-west-3"}

    use(**keyless.settings)
    inspect(f"{keyless.url}/set")
    assert signers(keyless) == {f"{s3.KEY_ID} us-east-1"}
    use(AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="", AWS_PROFILE="sso")
    assert "credential_process" in refusal(f"{keyless.url}/set")
    use(AWS_PROFILE="absent")
    assert '"absent"' in refusal(f"{keyless.url}/set")


def test_settings_that_are_wrong_are_named(keyless, use):
    for name, value in {
        "AWS_WEB_IDENTITY_TOKEN_FILE": "token",
        "AWS_MAX_ATTEMPTS": "many",
        "AWS_CA_BUNDLE": __file__,
    }.items():
        use(**{name: value})
        assert name in refusal(f"{keyless.url}/set")


def test_a_private_authority_is_trusted_only_if_it_is_named(seaweed, use):
    numbers = put_parts(seaweed, "trusted", 1)
    assert ids(read(f"{seaweed.url}/trusted")) == numbers
    use(AWS_CA_BUNDLE="")
    assert "certificate" in refusal(f"{seaweed.url}/trusted")


def test_google_is_anonymous_or_renews_the_machines_token(google, use, metadata, tmp_path):
    numbers = put_parts(google, "set", 2)
    use(GOOGLE_BEARER_TOKEN="", SHARDFEED_CACHE_DIR="none")
    assert ids(read(f"{google.url}/set")) == numbers
    assert signers(google) == {""}

    # Naming the metadata host is the consent to ask it.
    token = {"access_token": "first", "expires_in": 1}
    path = "/computeMetadata/v1/instance/service-accounts/default/token"
    google.issuers[path] = lambda request: (200, token)
    use(GCE_METADATA_HOST=f"127.0.0.1:{google.port}")
    files = shardfeed.Files(f"{google.url}/set", shuffle_window=1)
    assert ids(files[0][None]) == [0]
    assert signers(google) == {"Bearer first"}
    token["access_token"] = "second"
    wait_until(lambda: [files[10], files[0]] and signers(google) == {"Bearer second"})


def test_azure_takes_a_key_a_signature_or_an_applications_token(azure, use):
    numbers = put_parts(azure, "set", 2)
    use(SHARDFEED_CACHE_DIR="none")
    assert ids(read(f"{azure.url}/set")) == numbers
    assert {header.split(":")[0] for header in signers(azure)} == {"SharedKey account"}

    use(AZURE_STORAGE_CONNECTION_STRING="")
    assert "AZURE_STORAGE_ACCOUNT" in refusal(f"{azure.url}/set")
    use(AZURE_STORAGE_ACCOUNT="account", AZURE_STORAGE_ENDPOINT=f"{azure.address}/account")
    use(AZURE_STORAGE_SAS_TOKEN="?sv=2022-11-02&sig=5be07c14")
    assert ids(read(f"{azure.url}/set")) == numbers
    assert {request.query["sig"] for request in azure.requests} == {"5be07c14"}
    azure.fault = lambda request: "denied"
    assert "5be07c14" not in refusal(f"{azure.url}/set")

    azure.fault, token = lambda request: None, {"access_token": "first", "expires_in": 1}
    azure.issuers["/tenant/oauth2/v2.0/token"] = lambda request: (200, token)
    use(AZURE_STORAGE_SAS_TOKEN="", AZURE_AUTHORITY_HOST=azure.address)
    use(AZURE_CLIENT_ID="app", AZURE_CLIENT_SECRET=s3.SECRET, AZURE_TENANT_ID="tenant")
    azure.requests.clear()
    files = shardfeed.Files(f"{azure.url}/set", shuffle_window=1)
    assert ids(files[0][None]) == [0]
    assert signers(azure) == {"Bearer first"}
    token["access_token"] = "second"
    wait_until(lambda: [files[10], files[0]] and signers(azure) == {"Bearer second"})


def test_azure_without_credentials_is_anonymous(azure, use):
    numbers = put_parts(azure, "set", 2)
    # Any other address would be asked through the proxy, and so be seen.
    with mock_stores.Web() as proxy:
        use(AZURE_STORAGE_CONNECTION_STRING=f"BlobEndpoint={azure.address}/account")
        use(AZURE_PROXY_URL=proxy.address, AZURE_PROXY_EXCLUDES="127.0.0.1")
        assert ids(read(f"{azure.url}/set")) == numbers
    assert (signers(azure), proxy.requests) == ({""}, [])

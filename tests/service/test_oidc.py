"""Bearer token authentication against a mock OpenID Connect issuer."""

import json
import time
from types import SimpleNamespace

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

import shapward
from shapward_jobs.settings import Settings
from tests.support.http import assert_problem_response, run_http_server
from tests.support.service import Service, wait_until

SIGNING_KEYS = {"rsa": rsa.generate_private_key(65537, 2048), "ec": ec.generate_private_key(ec.SECP256R1())}
UNTRUSTED_KEY = rsa.generate_private_key(65537, 2048)


@pytest.fixture(scope="module")
def issuer(tmp_path_factory):
    issuer_state = SimpleNamespace(keys=dict(SIGNING_KEYS), is_unavailable=True)

    def handle_request(path, *_):
        if path == "/realm/.well-known/openid-configuration":
            content = {"issuer": issuer_state.url, "jwks_uri": f"{issuer_state.url}/keys"}
        else:
            content = {
                "keys": [to_public_jwk(key) | {"kid": key_id} for key_id, key in issuer_state.keys.items()]
            }
        return 502 if issuer_state.is_unavailable else 200, {}, json.dumps(content).encode()

    with run_http_server(handle_request) as url:
        issuer_state.url = f"{url}/realm"
        settings = {"oidc_issuer": issuer_state.url, "oidc_audience": "shapward"}
        with Service(tmp_path_factory.mktemp("oidc"), "gateway", **settings) as issuer_state.service:
            issuer_state.outage_responses = (
                send_get_request(issuer_state, create_token(issuer_state)),
                send_get_request(issuer_state, issuer_state.service.key),
            )
            issuer_state.is_unavailable = False
            wait_until(lambda: send_get_request(issuer_state, create_token(issuer_state)).is_success)
            yield issuer_state


def to_public_jwk(key):
    algorithm = jwt.get_algorithm_by_name("RS256" if isinstance(key, rsa.RSAPrivateKey) else "ES256")
    return algorithm.to_jwk(key.public_key(), as_dict=True)


def create_token(issuer, key=SIGNING_KEYS["rsa"], algorithm="RS256", kid="rsa", **claim_overrides):
    claims = {"iss": issuer.url, "aud": "shapward", "sub": "u17", "exp": time.time() + 600}
    claims |= {"tenant": "radiology", "scope": "openid shapward:read"} | claim_overrides
    non_null_claims = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(non_null_claims, key and jwt.Key.load(key, algorithm), algorithm, {"kid": kid})


def send_get_request(issuer, bearer_token, path="/v1/usage"):
    with issuer.service.create_http_client(bearer_token) as http:
        return http.get(path)


def test_token_is_scoped_to_tenant_and_audited_by_subject(issuer, sample_inputs):
    write_token = create_token(
        issuer, SIGNING_KEYS["ec"], "ES256", "ec", scope=None, scp=["shapward:write"], aud=["x", "shapward"]
    )
    dataset_id = shapward.Client(issuer.service.url, write_token).upload_dataset(sample_inputs.csv)["id"]
    assert send_get_request(issuer, create_token(issuer), f"/v1/datasets/{dataset_id}").is_success
    assert_problem_response(
        send_get_request(issuer, create_token(issuer, tenant="oncology"), f"/v1/datasets/{dataset_id}"), 404
    )
    audit_page = send_get_request(
        issuer, create_token(issuer, sub="u2", roles=["shapward:admin"]), f"/v1/audit?target={dataset_id}"
    ).json()
    assert [(entry["actor"], entry["status"]) for entry in audit_page["items"]] == [
        ("oidc:u17", 200),
        ("oidc:u17", 201),
    ]


@pytest.mark.parametrize(
    ("token_overrides", "expected_message"),
    [
        ({"key": UNTRUSTED_KEY}, "Signature"),
        ({"key": None, "algorithm": "none"}, "algorithm"),
        ({"key": json.dumps(to_public_jwk(SIGNING_KEYS["rsa"])["n"]), "algorithm": "HS256"}, "algorithm"),
        ({"key": SIGNING_KEYS["ec"], "algorithm": "ES256"}, "alg"),
        ({"kid": "unknown"}, "signing key"),
        ({"iss": "https://other.example"}, "issuer"),
        ({"aud": "payroll"}, "Audience"),
        ({"aud": None}, "aud"),
        ({"exp": time.time() - 60}, "expired"),
        ({"exp": None}, "exp"),
        ({"nbf": time.time() + 36_000}, "not yet"),
        ({"sub": None}, "sub"),
        ({"sub": "a\0"}, "subject"),
        ({"tenant": None}, "tenant"),
        ({"tenant": ["a", "b"]}, "tenant"),
    ],
)
def test_rejects_invalid_token_with_specific_message(issuer, token_overrides, expected_message):
    assert expected_message in assert_problem_response(
        send_get_request(issuer, create_token(issuer, **token_overrides)), 401
    )


@pytest.mark.parametrize("malformed_token", ["x", "a.b.c", "e30.e30.", "W10.W10.AA"])
def test_rejects_malformed_token(issuer, malformed_token):
    assert_problem_response(send_get_request(issuer, malformed_token), 401)


@pytest.mark.parametrize("scope", [None, "openid read admin", "shapward:reader", {"shapward:read": True}])
def test_token_without_shapward_scope_is_forbidden(issuer, scope):
    assert_problem_response(send_get_request(issuer, create_token(issuer, scope=scope)), 403)


def test_read_token_cannot_access_admin_routes(issuer):
    assert "admin" in assert_problem_response(send_get_request(issuer, create_token(issuer), "/v1/keys"), 403)


def test_rotated_signing_key_is_accepted(issuer):
    assert send_get_request(issuer, create_token(issuer)).is_success
    issuer.keys["next"] = rsa.generate_private_key(65537, 2048)
    assert wait_until(
        lambda: send_get_request(issuer, create_token(issuer, issuer.keys["next"], kid="next")).is_success, 30
    )


def test_api_keys_work_during_issuer_outage(issuer):
    token_response, api_key_response = issuer.outage_responses
    assert "issuer" in assert_problem_response(token_response, 503)
    assert api_key_response.is_success


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"oidc_issuer": "https://id.example"}, "oidc_audience"),
        ({"oidc_issuer": "http://id.example", "oidc_audience": "a"}, "https"),
    ],
)
def test_rejects_insecure_oidc_settings(settings, expected_message):
    with pytest.raises(shapward.OptionError, match=expected_message):
        Settings.from_flags(**settings)

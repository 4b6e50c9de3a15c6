"""Webhook delivery, verified with the Standard Webhooks reference library."""

import json
from types import SimpleNamespace

import pytest
from sqlalchemy import select
from standardwebhooks import Webhook, WebhookVerificationError

import shapward
from shapward_gateway.routes.webhooks.sender import validate_webhook_url
from shapward_jobs.database.schema import deliveries
from shapward_jobs.settings import Settings
from tests.service.conftest import STACKS, upload_inputs
from tests.support.http import assert_problem_response, run_http_server
from tests.support.service import Service, wait_until

LONG_FRAGMENT = "é" * 400  # Exceeds the URL length limit after percent-encoding.


@pytest.fixture(scope="module", params=STACKS)
def webhook_setup(request, tmp_path_factory, stack_factory):
    """Run a service and two webhook receivers, of which only one is in `webhook_hosts`."""
    state = SimpleNamespace(messages=[], statuses=[], disallowed_paths=[])

    def handle_allowed_request(path, headers, body):
        state.messages.append(SimpleNamespace(path=path, headers=headers, body=body))
        return state.statuses.pop(0) if state.statuses else 204, {"Location": state.disallowed_url}, b""

    def handle_disallowed_request(path, *_):
        state.disallowed_paths.append(path)
        return 204, {}, b""

    with (
        run_http_server(handle_allowed_request) as state.allowed_base_url,
        run_http_server(handle_disallowed_request) as state.disallowed_url,
    ):
        settings = {
            "webhook_hosts": state.allowed_base_url.removeprefix("http://"),
            **stack_factory(request.param),
        }
        with Service(tmp_path_factory.mktemp("wired"), "serve", workers=1, **settings) as state.service:
            yield state
    assert not state.disallowed_paths


def create_subscription(setup, path):
    key = setup.service.create_api_key("admin")
    http = setup.service.create_http_client(key)
    webhook = http.post(
        "/v1/webhooks", json={"url": f"{setup.allowed_base_url}{path}#{LONG_FRAGMENT}"}
    ).json()
    return shapward.Client(setup.service.url, key), http, webhook


def wait_for_messages(setup, path, min_count):
    def filter_messages():
        return [message for message in setup.messages if message.path == path]

    wait_until(
        lambda: (
            len(filter_messages()) >= min_count and not setup.service.database.fetch_rows(select(deliveries))
        )
    )
    return filter_messages()


def test_job_completion_message_is_signed_and_contains_only_id_and_status(webhook_setup, sample_inputs):
    (client, http, webhook), (_, _, other_webhook) = (
        create_subscription(webhook_setup, "/ours"),
        create_subscription(webhook_setup, "/theirs"),
    )
    job = client.wait(client.submit("shapley", **upload_inputs(client, sample_inputs)))
    (message,) = wait_for_messages(webhook_setup, "/ours", 1)
    payload = Webhook(webhook["secret"]).verify(message.body, message.headers)
    assert payload.pop("timestamp")[:19] == job["finished_at"][:19]
    assert payload == {"type": "job.successful", "data": {"id": job["id"], "status": "successful"}}
    with pytest.raises(WebhookVerificationError):
        Webhook(other_webhook["secret"]).verify(message.body, message.headers)
    assert not wait_for_messages(webhook_setup, "/theirs", 0)

    list_response = http.get("/v1/webhooks")
    assert webhook["secret"] not in list_response.text
    assert list_response.json()["items"][0]["last_outcome"] == "HTTP 204"
    assert http.delete(f"/v1/webhooks/{webhook['id']}").status_code == 204
    client.shapley(**job["inputs"])
    assert len(wait_for_messages(webhook_setup, "/ours", 1)) == 1


def test_redirect_is_not_followed_and_delivery_is_retried_after_restart(webhook_setup, sample_inputs):
    client, _, webhook = create_subscription(webhook_setup, "/moved")
    webhook_setup.statuses.append(307)
    job = client.submit("shapley", **upload_inputs(client, sample_inputs))
    wait_until(
        lambda: (
            webhook_setup.service.database.fetch_rows(select(deliveries).where(deliveries.c.attempts == 1))
            or not webhook_setup.statuses
        )
    )
    webhook_setup.service.stop_process()
    webhook_setup.service.start_process()
    first_message, second_message = wait_for_messages(webhook_setup, "/moved", 2)
    assert first_message.headers["webhook-id"] == second_message.headers["webhook-id"]
    assert Webhook(webhook["secret"]).verify(second_message.body, second_message.headers) == json.loads(
        first_message.body
    )
    assert json.loads(first_message.body)["data"]["id"] == job["id"]


def test_rejects_hosts_outside_allowlist(webhook_setup, embedded_service):
    with (
        webhook_setup.service.create_http_client() as http,
        embedded_service.create_http_client() as default_service_http,
    ):
        assert "not listed" in assert_problem_response(
            http.post("/v1/webhooks", json={"url": webhook_setup.disallowed_url}), 422
        )
        assert "not listed" in assert_problem_response(
            default_service_http.post("/v1/webhooks", json={"url": webhook_setup.allowed_base_url}), 422
        )


@pytest.mark.parametrize(
    ("url", "is_allowed"),
    [
        ("https://HOOKS.example/a?b", True),
        ("http://hooks.example:8080", True),
        ("https://tls.example/", True),
        ("http://[::1]:9/", True),
        ("http://tls.example/", False),
        ("https://hooks.example.other.example/", False),
        ("https://hooks.example@other.example/", False),
        ("https://other.example\\@hooks.example/", False),
        ("https://other.example#hooks.example", False),
        ("ftp://hooks.example/", False),
        ("hooks.example", False),
        ("http://hooks.example:99999", False),
        ("http://[", False),
    ],
)
def test_allowlist_matches_parsed_url_host(url, is_allowed):
    settings = Settings(webhook_hosts="Hooks.example, tls.example:443, [::1]:9")
    if is_allowed:
        assert validate_webhook_url(url, settings).host in url.lower()
    else:
        with pytest.raises(shapward.OptionError):
            validate_webhook_url(url, settings)

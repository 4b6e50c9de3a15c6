"""Spelling suggestions in `Client` and in the response to a job body."""

import pytest

from shapward import OptionError

MISSPELLINGS = [("tolerence", "tolerance"), ("backgrond", "background")]


@pytest.mark.parametrize(("misspelt_name", "expected_name"), MISSPELLINGS)
def test_misspelt_option_gets_a_suggestion(embedded_service, misspelt_name, expected_name):
    client, keywords = embedded_service.client, {"model": "model_0", "data": "dataset_0", misspelt_name: 1}
    suggestion = f"Did you mean '{expected_name}'?"
    for send_request in (
        lambda: client.shapley(**keywords),
        lambda: client.submit("shapley", **keywords),
        lambda: client.explain("model_0", {}, **{misspelt_name: 1}),
    ):
        with pytest.raises(OptionError) as error_info:
            send_request()
        assert suggestion in str(error_info.value)
    with embedded_service.create_http_client() as http:
        response = http.post("/v1/jobs", json={"kind": "shapley", **keywords})
    assert response.status_code == 422
    assert suggestion in response.json()["detail"]

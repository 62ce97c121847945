import openai
import pytest

from tests.models.tiny_vision import build_vision_model
from tests.support.mock_server import mock_server
from tests.support.serving import model_server, tiny_models

KEYS = """
tenants.shop.api_keys = ["shop-key"]
tenants.poor = { api_keys = ["poor-key"], tokens_per_minute = 30, models = ["chat"] }
"""


@pytest.fixture(scope="module")
def far():
    """The server of the model `far`, for what a test must dictate."""
    with mock_server() as mock:
        yield mock


@pytest.fixture(scope="module")
def client(tmp_path_factory, far):
    """It checks each reply against its types."""
    directory = tmp_path_factory.mktemp("serve")
    build_vision_model(directory / "eyes")
    models = {**tiny_models(directory), "eyes": directory / "eyes"}
    remote = f'[models.far.remote]\nurl = "{far.url}"\napi_type = "open_ai"\nserver = "vllm"'
    with (
        model_server(directory, models, KEYS + remote) as server,
        openai.OpenAI(
            base_url=f"{server.url}/v1",
            api_key="shop-key",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        ) as client,
    ):
        yield client

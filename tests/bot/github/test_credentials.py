"""Reading the credentials and the server from the environment."""

import pytest

from kernelopt.bot.github import credentials
from kernelopt.engine.core.errors import BadInput


def test_a_key_file_that_holds_no_key_is_refused_at_once(tmp_path):
    (tmp_path / "app.pem").write_text("not a key")
    environment = {"KERNELOPT_APP_ID": "1", "KERNELOPT_APP_KEY_FILE": str(tmp_path / "app.pem")}

    with pytest.raises(BadInput, match="RSA private key"):
        credentials.require(environment)


@pytest.mark.parametrize(
    ("api", "server"),
    [
        ("https://api.github.com", "https://github.com"),
        ("https://api.acme.ghe.com", "https://acme.ghe.com"),
        ("https://git.example.com/api/v3", "https://git.example.com"),
    ],
)
def test_either_url_implies_the_other(api, server):
    for given in ({"GITHUB_API_URL": api}, {"GITHUB_SERVER_URL": f"{server}/"}):
        found = credentials.require({"GITHUB_TOKEN": "t0ken", **given})
        assert (found.api_url, found.server_url) == (api, server)
        assert "t0ken" not in repr(found)

"""Runs a command with Key Vault secrets in its environment: VARIABLE=URL... -- COMMAND...

A task runs this on its node, as the pool's identity. No secret goes to a file or a command line.
"""

import os
import sys
from urllib.parse import urlsplit

import requests
from azure.core.exceptions import AzureError
from azure.identity import DefaultAzureCredential


def fetch(url: str, credential: DefaultAzureCredential) -> str:
    service = urlsplit(url).netloc.partition(".")[2]  # vault.azure.net, or a national cloud's
    token = credential.get_token(f"https://{service}/.default").token
    headers = {"Authorization": f"Bearer {token}"}
    reply = requests.get(url, {"api-version": "7.4"}, headers=headers, timeout=60)
    reply.raise_for_status()
    return str(reply.json()["value"]).strip()  # one that was set from a file ends in a newline


def main() -> None:
    end = sys.argv.index("--")
    secrets, command = sys.argv[1:end], sys.argv[end + 1 :]
    credential = DefaultAzureCredential()
    for secret in secrets:
        variable, _, url = secret.partition("=")
        try:
            os.environ[variable] = fetch(url, credential)
        except (AzureError, requests.RequestException) as error:
            sys.exit(
                f"cannot fetch {variable} from {url}: {error}; check the address, and that the "
                "pool's identity is Key Vault Secrets User there"
            )
    os.execv(command[0], command)


if __name__ == "__main__":
    main()

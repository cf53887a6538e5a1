"""Reference artifacts, and a way to give one to a run that another process may be writing.

The SDK saves an artifact only through a run that it has opened. Opening and closing one writes its
config, summary and state, over those of its writer. So `save` makes the SDK's requests itself.
"""

import base64
import hashlib
import json
import re
import urllib.parse
import urllib.request
from typing import Any

import wandb

from syncd.metrics import Checkpoint
from syncd_wandb.server import Server

_UPLOAD_SECONDS = 20
_CREATE = """mutation CreateArtifact($input: CreateArtifactInput!) {
    createArtifact(input: $input) { artifact { id state } }
}"""
_ANNOUNCE = """mutation CreateArtifactManifest(
    $artifactID: ID!, $name: String!, $digest: String!,
    $entityName: String!, $projectName: String!, $runName: String!
) {
    createArtifactManifest(input: {
        artifactID: $artifactID, name: $name, digest: $digest, type: FULL,
        entityName: $entityName, projectName: $projectName, runName: $runName
    }) { artifactManifest { file { uploadUrl uploadHeaders } } }
}"""
_COMMIT = """mutation CommitArtifact($artifactID: ID!) {
    commitArtifact(input: {artifactID: $artifactID}) { artifact { id } }
}"""


def reference(name: str, checkpoint: Checkpoint) -> Any:
    path, url = (
        text.encode(errors="backslashreplace").decode()
        for text in (checkpoint.path, checkpoint.url)
    )
    artifact = wandb.Artifact(name, type="model", metadata={"path": path, "step": checkpoint.step})
    entry = re.sub(r"[^\w.=-]", "_", checkpoint.path, flags=re.ASCII)[-200:]
    artifact.add_reference(url, name=entry, checksum=False)
    return artifact


def save(server: Server, run_id: str, artifact: Any) -> None:
    """Saving the same again changes nothing."""
    project = server.project
    place = {"entityName": project.entity, "projectName": project.name, "runName": run_id}
    described = {
        "artifactTypeName": artifact.type,
        "artifactCollectionName": artifact.name,
        "aliases": [{"artifactCollectionName": artifact.name, "alias": "latest"}],
        "digest": artifact.digest,
        "digestAlgorithm": "MANIFEST_MD5",
        "enableDigestDeduplication": True,
        "metadata": json.dumps(artifact.metadata),
    }
    created = server.mutate(_CREATE, input=place | described)["createArtifact"]["artifact"]
    if created["state"] == "COMMITTED":
        return
    listing = artifact.manifest.to_manifest_json()
    for entry in listing["contents"].values():
        entry.setdefault("size", 0)
    manifest = json.dumps(listing).encode()
    digest = base64.b64encode(hashlib.md5(manifest, usedforsecurity=False).digest()).decode()
    announced = server.mutate(
        _ANNOUNCE, artifactID=created["id"], name="wandb_manifest.json", digest=digest, **place
    )
    file = announced["createArtifactManifest"]["artifactManifest"]["file"]
    headers = dict(header.split(":", 1) for header in file["uploadHeaders"])
    url = urllib.parse.urljoin(wandb.setup().settings.base_url, file["uploadUrl"])
    upload = urllib.request.Request(url, manifest, headers, method="PUT")
    urllib.request.urlopen(upload, timeout=_UPLOAD_SECONDS).close()
    server.mutate(_COMMIT, artifactID=created["id"])

"""Runs the containers of `gradwire manifest` as plain processes."""

import base64
import re
from pathlib import Path


def objects(manifest, kind):
    return {item["metadata"]["name"]: item for item in manifest["items"] if item["kind"] == kind}


def expand(text, variables):
    """As the kubelet does."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


def container_of(job, index):
    """The command and the environment of one of the job's pods."""
    [container] = job["spec"]["template"]["spec"]["containers"]
    fields = {
        "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index),
        "metadata.labels['batch.kubernetes.io/controller-uid']": job["metadata"].get("uid", "1"),
    }
    variables = {}
    for variable in container["env"]:
        if "valueFrom" in variable:
            value = fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
        else:
            value = expand(variable["value"], variables)
        variables[variable["name"]] = value
    command = container["command"] + container.get("args", [])
    return [expand(word, variables) for word in command], variables


def claims_of(job):
    """For each path at which the job's pods mount a claim: its name, and whether they can write."""
    pod = job["spec"]["template"]["spec"]
    sources = {each["name"]: each.get("persistentVolumeClaim") for each in pod.get("volumes", [])}
    return {
        mount["mountPath"]: (source["claimName"], not source.get("readOnly"))
        for mount in pod["containers"][0].get("volumeMounts", [])
        if (source := sources[mount["name"]])
    }


def write_secrets(manifest, job):
    """Puts the files of the job's projected volume where its pods mount them."""
    pod = job["spec"]["template"]["spec"]
    mounts = {
        mount["name"]: Path(mount["mountPath"]) for mount in pod["containers"][0]["volumeMounts"]
    }
    for volume in pod["volumes"]:
        for source in volume.get("projected", {}).get("sources", []):
            data = objects(manifest, "Secret")[source["secret"]["name"]]["data"]
            mounts[volume["name"]].mkdir(exist_ok=True)
            for item in source["secret"]["items"]:
                (mounts[volume["name"]] / item["path"]).write_bytes(
                    base64.b64decode(data[item["key"]])
                )

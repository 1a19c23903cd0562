"""The vLLM plug-in. vLLM calls `register` in each of its processes; see docs/vllm.md."""

import logging
from importlib.metadata import version

from hybridattn.vllm.policy import KNOWN_RELEASE, is_known_release, read_setting

# vLLM prints what is logged under its own name.
LOG = logging.getLogger("vllm.hybridattn")


def register() -> None:
    setting, release = read_setting(), version("vllm")
    if setting == "off":
        return
    if not is_known_release(release):
        reason = f"it knows vLLM {KNOWN_RELEASE}, and this is {release}"
        if setting == "on":
            raise RuntimeError(f"hybridattn was forced on, but {reason}")
        LOG.warning("hybridattn stands aside: %s", reason)
        return
    from hybridattn.vllm.hooks import install

    install()

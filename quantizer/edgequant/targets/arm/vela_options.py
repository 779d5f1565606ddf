"""Builds an Ethos-U compile spec from Vela's options, and checks them before anything runs."""

import configparser
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import EdgequantError, create_unknown_name_error
from ...utils.files import translate_read_errors
from .lowering import require_packages

if TYPE_CHECKING:
    from executorch.backends.arm.ethosu import EthosUCompileSpec

_SECTION_BY_FLAG = {"--memory-mode": "Memory_Mode", "--system-config": "System_Config"}


def create_ethos_u_spec(
    name: str,
    memory_mode: str | None,
    system_config: str | None,
    config_path: Path | None,
    flags: Sequence[str],
) -> EthosUCompileSpec:
    """Return the compile spec of an Ethos-U configuration. `None` selects ExecuTorch's default.

    Args:
        name: The configuration, such as `ethos-u55-128`.
        memory_mode: The name of a `Memory_Mode` section of the configuration file.
        system_config: The name of a `System_Config` section.
        config_path: Vela's `.ini` file.
        flags: Further arguments for Vela.
    """
    if not name.startswith("ethos-u"):
        raise EdgequantError(f"Vela's options need an ethos-u target, not {name!r}.")
    require_packages("arm", "tosa_tools", "ethosu")
    from executorch.backends.arm.ethosu import EthosUCompileSpec

    config_argument = config_path and str(config_path.resolve())
    # ExecuTorch splits Vela's command line at spaces.
    if config_argument and (" " in config_argument or not config_argument.endswith(".ini")):
        raise EdgequantError(f"Vela needs an .ini path without spaces, not '{config_argument}'.")
    spec = EthosUCompileSpec(name, system_config, memory_mode, list(flags), config_argument)

    config_file = config_path or files("ethosu") / "config_files" / "Arm" / "vela.ini"
    config = configparser.ConfigParser()
    with translate_read_errors(Path(str(config_file)), "a Vela configuration"):
        config.read_string(config_file.read_text("utf-8"))
    for argument in spec.compiler_flags:
        flag, _, value = argument.partition("=")
        if (kind := _SECTION_BY_FLAG.get(flag)) and not config.has_section(f"{kind}.{value}"):
            names = (x.removeprefix(f"{kind}.") for x in config.sections() if x.startswith(kind))
            raise create_unknown_name_error(f"Vela {kind.replace('_', ' ').lower()}", value, names)
    return spec

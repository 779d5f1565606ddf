"""What the upstream quantizers' setters and attributes have in common."""

from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from typing import Self

from ..config.recipe import FLOAT, Recipe, Rule
from ..pt2e.quantizer import Quantizer
from ..scheme import Format
from .configs import Config, convert_config_to_format, is_qat_config


class RecipeAttribute[T]:
    """An attribute, `None` at first, whose assignment rebuilds the quantizer's recipe."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, quantizer: ConfiguredQuantizer, owner: type | None = None) -> T | None:
        return getattr(quantizer, "__dict__", {}).get(self.name)

    def __set__(self, quantizer: ConfiguredQuantizer, value: T | None) -> None:
        quantizer.__dict__[self.name] = value
        quantizer.rebuild_recipe()


class SelectorConfigs(MutableMapping[Hashable, Config]):
    """A live view of the configs of one selector, such as `module`, by the selector's value."""

    def __init__(self, quantizer: ConfiguredQuantizer, selector: str) -> None:
        self.quantizer, self.selector = quantizer, selector

    def __getitem__(self, key: Hashable) -> Config:
        return self.quantizer.selector_configs[self.selector, key]

    def __setitem__(self, key: Hashable, config: Config) -> None:
        self.quantizer.set_selector_config(self.selector, key, config)

    def __delitem__(self, key: Hashable) -> None:
        del self.quantizer.selector_configs[self.selector, key]
        self.quantizer.rebuild_recipe()

    def __iter__(self) -> Iterator[Hashable]:
        keys = self.quantizer.selector_configs
        return iter([key for selector, key in keys if selector == self.selector])

    def __len__(self) -> int:
        return sum(1 for _ in self)


class SelectorAttribute:
    """A dict-like attribute that can be assigned or edited in place, as the upstream ones can."""

    def __init__(self, selector: str) -> None:
        self.selector = selector

    def __get__(self, quantizer: ConfiguredQuantizer, owner: type | None = None) -> SelectorConfigs:
        return SelectorConfigs(quantizer, self.selector)

    def __set__(self, quantizer: ConfiguredQuantizer, configs: Mapping[Hashable, Config]) -> None:
        new_configs, view = dict(configs), SelectorConfigs(quantizer, self.selector)
        view.clear()
        view.update(new_configs)


class ConfiguredQuantizer(Quantizer):
    """A quantizer whose `recipe` follows its configs. Until one is set, every op stays float.

    Attributes:
        precedence: The selectors from the weakest to the strongest. Of two configs with the same
            selector, the first wins. With `None`, the latest config wins, whatever its selector.
        selector_configs: The config of each `(selector, value)`, where the selector is a keyword
            of `Rule`.
    """

    precedence: tuple[str, ...] | None = None

    global_config = RecipeAttribute[Config]()
    module_name_config = SelectorAttribute("module")
    module_type_config = SelectorAttribute("module_type")

    def __init__(self, target: object) -> None:
        super().__init__(target, FLOAT)
        self.selector_configs: dict[tuple[str, Hashable], Config] = {}

    def set_global(self, quantization_config: Config) -> Self:
        """Set the config of the ops that no other setter selects. `None` leaves them float."""
        self.global_config = quantization_config
        return self

    def set_module_name(self, module_name: str, quantization_config: Config) -> Self:
        """Set the config of the ops inside the submodule with this path."""
        return self.set_selector_config("module", module_name, quantization_config)

    def set_module_type(self, module_type: type, quantization_config: Config) -> Self:
        """Set the config of the ops inside each submodule of this type."""
        return self.set_selector_config("module_type", module_type, quantization_config)

    def set_selector_config(self, selector: str, value: Hashable, config: Config) -> Self:
        """Set the config of the ops that `Rule(..., selector=value)` matches."""
        if self.precedence is None:
            self.selector_configs.pop((selector, value), None)
        self.selector_configs[selector, value] = config
        self.rebuild_recipe()
        return self

    def rebuild_recipe(self) -> None:
        self.recipe = Recipe(*self._create_rules())
        self.qat = any(map(is_qat_config, (self.global_config, *self.selector_configs.values())))

    def _create_rules(self) -> list[Rule]:
        """Return the rules from the weakest to the strongest."""
        keys = list(self.selector_configs)
        if precedence := self.precedence:
            keys.reverse()
            keys.sort(key=lambda key: precedence.index(key[0]))
        rules = [Rule(self._convert_config(self.global_config))]
        for selector, value in keys:
            format = self._convert_config(self.selector_configs[selector, value])
            # One script serves many models, so a type or an op may be absent. A name may not.
            is_optional = selector in ("module_type", "op")
            rules.append(Rule(format, **{selector: value}, optional=is_optional))  # type: ignore[arg-type]
        return rules

    def _convert_config(self, config: Config) -> Format | str:
        return FLOAT if config is None else convert_config_to_format(config, self.target)

"""Edit a gate that is an expression inside a function, by first giving it a function of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernels.llama import cpp
from kernels.llama.sites.architecture_block import ArchitectureBlock
from kernels.llama.sites.editor import Files, Instrumentation, Reader, path_of
from kernels.llama.sites.kinds.returns import ReturnEditor
from search_spaces.catalog.cuda_gates.declaration import CudaGate
from search_spaces.catalog.cuda_gates.sites import Expression, Return
from search_spaces.records.table import Rule

_PARAMETER_TYPES = {"type": "ggml_type", "cc": "int", "has_kv_rows": "bool"}


@dataclass(frozen=True)
class ExpressionEditor:
    gate: CudaGate
    site: Expression

    def instrument(self, files: Files, build: Instrumentation) -> None:
        self._with_function(files).instrument(files, build)

    def reader(self, files: Files) -> Reader:
        copy = Files(files.tree, files)
        return self._with_function(copy).reader(copy)

    def write_patch(self, files: Files, block: ArchitectureBlock, rules: Sequence[Rule]) -> None:
        self._with_function(files).write_patch(files, block, rules)

    def _with_function(self, files: Files) -> ReturnEditor:
        """Add the gate's function unless a patch already has, and return the editor for that function."""
        site, path = self.site, path_of(self.site.file)
        if not cpp.find_function(files[path], site.function):
            caller, what = cpp.function(files[path], site.within), f"the expression for {self.gate.name}"
            call = f"{site.function}({', '.join(site.arguments.values())})"
            default = "true" if site.is_safety_check else self._as_default(caller.expect(site.pattern, what)[0])
            replacement = rf"\g<0> && {call}" if site.is_safety_check else "!" * site.is_refusal + call
            text = caller.substitute(site.pattern, replacement, what)
            parameters = ", ".join(f"const {_PARAMETER_TYPES.get(name, 'int64_t')} {name}" for name in site.arguments)
            definition = (
                f"static bool {site.function}({parameters}) {{\n"
                f"    GGML_UNUSED_VARS({', '.join(site.arguments)});\n    return {default};\n}}\n\n"
            )
            at = cpp.above_comments(text, caller.start)
            files[path] = cpp.splice(text, at, at, definition)
        only_if = " && ".join(f"{name} == {value}" for name, value in site.only_at.items())
        added = Return(
            file=site.file, function=site.function, parameters=site.parameters, only_if=only_if,
            other_arguments=site.only_at,
        )  # fmt: skip
        return ReturnEditor(self.gate, added)

    def _as_default(self, expression: str) -> str:
        """Restate the caller's expression in the new function's parameters."""
        for name, argument in self.site.arguments.items():
            expression = expression.replace(argument, name)
        return "!" * self.site.is_refusal + expression

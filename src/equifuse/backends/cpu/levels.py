"""The processors that an object file can be built for, and how its code tells that it runs on one."""

from __future__ import annotations

from typing import NamedTuple

from equifuse.backends.cpu.target import Target, host


class Level(NamedTuple):
    """On x86-64, the bits that must be set: in ``ecx`` of ``cpuid`` leaf 1, in ``ebx`` of leaf 7, and in ``xcr0``."""

    architecture: str
    features: str
    bits: tuple[int, int, int] = (0, 0, 0)


def _bits(*positions: int) -> int:
    return sum(1 << position for position in positions)


# SSE3, SSSE3, FMA, SSE4.1, SSE4.2, OSXSAVE, AVX and F16C; AVX2; the system saves 128 and 256 bits of each register.
_AVX2 = _bits(0, 9, 12, 19, 20, 27, 28, 29), _bits(5), _bits(1, 2)
# Also AVX-512 F, DQ, BW and VL; the system saves masks and 512 bits.
_AVX512 = _AVX2[0], _AVX2[1] | _bits(16, 17, 30, 31), _AVX2[2] | _bits(5, 6, 7)

LEVELS = {
    "sse2": Level("x86_64", "+sse2"),
    "avx2": Level("x86_64", "+avx,+avx2,+fma", _AVX2),
    "avx512": Level("x86_64", "+avx,+avx2,+fma,+avx512f,+avx512dq,+avx512bw,+avx512vl", _AVX512),
    "neon": Level("aarch64", "+neon"),
}


def level_name(asked: str | None) -> str:
    """``"native"`` is the best for this processor. ``None`` is AVX2 on x86-64, since grids and clusters are mixed."""
    architecture, enabled = host().triple.split("-")[0], set(host().features.split(","))
    # LLVM's bindings read only this machine's own assembly, in which an x86 object asks what the processor has.
    choices = [name for name, level in LEVELS.items() if architecture == "x86_64" or level.architecture != "x86_64"]
    if asked is None and architecture == "x86_64":
        return "avx2"
    if asked in (None, "native"):
        choices = [name for name in choices if enabled.issuperset(LEVELS[name].features.split(","))]
        return choices[-1] if choices else "neon"
    if asked not in choices:
        raise ValueError(f"Unknown target {asked!r}. The choices on this machine are {', '.join(choices)}, native.")
    return str(asked)


def target_of(level: Level) -> Target:
    """For this machine's operating system."""
    system = host().triple.split("-", 1)[1]
    return Target(
        f"{level.architecture}-{system}", "x86-64" if level.architecture == "x86_64" else "generic", level.features
    )


def baseline(level: Level) -> str:
    """The attributes of a function that any processor of the architecture can run."""
    return 'nounwind "target-features"="+sse2"' if level.architecture == "x86_64" else "nounwind"


def fits(level: Level) -> str:
    """LLVM text of ``i1 @fits()``. A virtual machine takes tens of microseconds to answer, so a yes is remembered."""
    if not any(level.bits):
        return "define i1 @fits() { ret i1 true }"
    first, second, saved = level.bits
    cpuid = 'call {i32, i32, i32, i32} asm sideeffect "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"'
    return f"""
@known = internal global i8 0
define i1 @fits() {baseline(level)} {{
  %known = load atomic i8, ptr @known monotonic, align 1
  %is_known = trunc i8 %known to i1
  br i1 %is_known, label %yes, label %leaf1
leaf1:
  %one = {cpuid}(i32 1, i32 0)
  %ecx = extractvalue {{i32, i32, i32, i32}} %one, 2
  {_has("ecx", first, "leaf7")}
leaf7:
  %seven = {cpuid}(i32 7, i32 0)
  %ebx = extractvalue {{i32, i32, i32, i32}} %seven, 1
  {_has("ebx", second, "system")}
system:
  %control = call {{i32, i32}} asm sideeffect "xgetbv", "={{ax}},={{dx}},{{cx}}"(i32 0)
  %xcr0 = extractvalue {{i32, i32}} %control, 0
  {_has("xcr0", saved, "learn")}
learn:
  store atomic i8 1, ptr @known monotonic, align 1
  br label %yes
yes:
  ret i1 true
no:
  ret i1 false
}}"""


def _has(register: str, bits: int, onward: str) -> str:
    return f"""%{register}.bits = and i32 %{register}, u0x{bits:08x}
  %{register}.all = icmp eq i32 %{register}.bits, u0x{bits:08x}
  br i1 %{register}.all, label %{onward}, label %no"""

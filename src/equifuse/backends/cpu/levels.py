"""The processors that an object file can be built for, and how its code tells which one it runs on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from equifuse.backends.cpu.target import Target, this_processor


class Level(NamedTuple):
    """A set of instructions.

    On x86-64, ``bits`` must be set: in ``ecx`` of ``cpuid`` leaf 1, in ``ebx`` of leaf 7, and in ``xcr0``.
    """

    name: str
    architecture: str
    features: str
    bits: tuple[int, int, int] = (0, 0, 0)

    @property
    def target(self) -> Target:
        """The target of this level, with this machine's operating system."""
        system = this_processor().triple.split("-", 1)[1]
        cpu = "x86-64" if self.architecture == "x86_64" else "generic"
        return Target(f"{self.architecture}-{system}", cpu, self.features)

    @property
    def attributes(self) -> str:
        """LLVM's attributes for a function of this level. Unwind tables let debuggers walk through it."""
        return f'uwtable "target-features"="{self.features}"'


def _bits(*positions: int) -> int:
    return sum(1 << position for position in positions)


# SSE3, SSSE3, FMA, SSE4.1, SSE4.2, OSXSAVE, AVX and F16C; AVX2; the system saves 128 and 256 bits of each register.
_AVX2 = _bits(0, 9, 12, 19, 20, 27, 28, 29), _bits(5), _bits(1, 2)
# Also AVX-512 F, DQ, BW and VL; the system saves masks and 512 bits.
_AVX512 = _AVX2[0], _AVX2[1] | _bits(16, 17, 30, 31), _AVX2[2] | _bits(5, 6, 7)

# Within an architecture, each level needs all that the one before it needs.
LEVELS = {
    "sse2": Level("sse2", "x86_64", "+sse2"),
    "avx2": Level("avx2", "x86_64", "+avx,+avx2,+fma", _AVX2),
    "avx512": Level("avx512", "x86_64", "+avx,+avx2,+fma,+avx512f,+avx512dq,+avx512bw,+avx512vl", _AVX512),
    "neon": Level("neon", "aarch64", "+neon"),
}


def levels_for(target: str | None) -> list[Level]:
    """The levels that a ``target`` option names, from the least to the best.

    It is one name, or several between commas. ``"native"`` is the best level of this processor. ``None`` is AVX2 and
    AVX-512 on x86-64, since grids and clusters are mixed.
    """
    is_x86 = this_processor().triple.startswith("x86_64")
    # LLVM's bindings read only this machine's own assembly, in which an x86 object asks what the processor has.
    choices = {name: level for name, level in LEVELS.items() if is_x86 or level.architecture != "x86_64"}
    if target is None:
        target = "avx2,avx512" if is_x86 else "neon"
    asked = [name.strip() for name in str(target).split(",")]
    names = [_native() if name == "native" else name for name in asked]
    for name in names:
        if name not in choices:
            raise ValueError(f"Unknown target {name!r}. The choices on this machine are {', '.join(choices)}, native.")
    levels = [level for name, level in choices.items() if name in names]
    if len({level.architecture for level in levels}) > 1:
        raise ValueError(f"An object file is for one architecture, but the target {target!r} mixes x86-64 and Arm.")
    return levels


def _native() -> str:
    enabled = set(this_processor().features.split(","))
    fitting = [name for name, level in LEVELS.items() if enabled.issuperset(level.features.split(","))]
    return fitting[-1] if fitting else "neon"


def baseline(level: Level) -> Level:
    """The level that every processor of the same architecture has."""
    return next(other for other in LEVELS.values() if other.architecture == level.architecture)


def counter(levels: Sequence[Level]) -> str:
    """LLVM text of ``i32 @fitting()``, which counts the levels that this processor has. The last of those is its best.

    A virtual machine takes tens of microseconds to answer, so the count is remembered.
    """
    start = f"define i32 @fitting() nounwind {baseline(levels[0]).attributes} {{"
    if not any(levels[-1].bits):
        return f"{start} ret i32 {len(levels)} }}"
    cpuid = 'call {i32, i32, i32, i32} asm sideeffect "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"'
    counting = "\n".join(_count(i, level) for i, level in enumerate(levels))
    # Only a processor with OSXSAVE (bit 27) has xgetbv. All of those that also have AVX and F16C have leaf 7.
    return f"""
@known = internal global i32 0
{start}
start:
  %known = load atomic i32, ptr @known monotonic, align 4
  %is_known = icmp ne i32 %known, 0
  br i1 %is_known, label %remembered, label %ask
remembered:
  ret i32 %known
ask:
  %one = {cpuid}(i32 1, i32 0)
  %ecx = extractvalue {{i32, i32, i32, i32}} %one, 2
  %seven = {cpuid}(i32 7, i32 0)
  %ebx = extractvalue {{i32, i32, i32, i32}} %seven, 1
  %osxsave = and i32 %ecx, {_bits(27)}
  %can_ask_system = icmp ne i32 %osxsave, 0
  br i1 %can_ask_system, label %system, label %count
system:
  %control = call {{i32, i32}} asm sideeffect "xgetbv", "={{ax}},={{dx}},{{cx}}"(i32 0)
  %saved = extractvalue {{i32, i32}} %control, 0
  br label %count
count:
  %xcr0 = phi i32 [0, %ask], [%saved, %system]
  %count.0 = add i32 0, 0
{counting}
  store atomic i32 %count.{len(levels)}, ptr @known monotonic, align 4
  ret i32 %count.{len(levels)}
}}"""


def _count(i: int, level: Level) -> str:
    """LLVM text that adds one to the count if the registers have all the bits of the level."""
    lines = []
    for register, bits in zip(("ecx", "ebx", "xcr0"), level.bits, strict=True):
        lines.append(f"  %{register}.{i}.bits = and i32 %{register}, u0x{bits:08x}")
        lines.append(f"  %{register}.{i}.all = icmp eq i32 %{register}.{i}.bits, u0x{bits:08x}")
    lines.append(f"  %processor.{i} = and i1 %ecx.{i}.all, %ebx.{i}.all")
    lines.append(f"  %fits.{i} = and i1 %processor.{i}, %xcr0.{i}.all")
    lines.append(f"  %one.{i} = zext i1 %fits.{i} to i32")
    lines.append(f"  %count.{i + 1} = add i32 %count.{i}, %one.{i}")
    return "\n".join(lines)

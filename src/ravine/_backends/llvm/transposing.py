"""Prints the functions that copy a piece of a transposed tensor to a buffer in the grid's order, or back.

The buffer stays in cache, so the tensor's memory is still read and written once.
"""

import enum

from ravine._backends.llvm.builder import Builder, Value
from ravine._backends.llvm.shuffles import deinterleaved, interleaved

BUFFERED = 1 << 14  # entries
_LANES, _MOST_SHUFFLED_TAPS = 16, 32


class Mover(enum.IntEnum):
    GRADIENT_IN = 0
    WEIGHT_IN = 1
    WEIGHT_OUT = 2


def shuffled_taps(taps: int) -> int:
    """0 for so many that they are copied one by one."""
    return taps if taps <= _MOST_SHUFFLED_TAPS else 0


def _channels(bits: int, taps: int, is_out: bool) -> str:
    """All taps of `_LANES` channels."""
    build, element = Builder(), f"i{bits}"
    buffered = [build.offset(Value("%buffered", "ptr"), tap * _LANES, bits // 8) for tap in range(taps)]
    starts = (build.binary("mul", Value("%channels", "i64"), tap) for tap in range(taps))
    stored = [build.offset(Value("%stored", "ptr"), start, bits // 8) for start in starts]
    sources, targets = (buffered, stored) if is_out else (stored, buffered)
    vectors = [build.load(address, element, _LANES) for address in sources]
    shuffled = deinterleaved(build, vectors) if is_out else interleaved(build, vectors)
    for address, vector in zip(targets, shuffled, strict=True):
        build.store(address, vector)
    return "\n".join(build.lines)


def mover_text(bits: int, taps: int, is_out: bool) -> str:
    """`@run` copies `count` entries from number `first` on."""
    source, target = ("%buffered", "%stored") if is_out else ("%stored", "%buffered")
    return f"""
define void @run(ptr noalias %buffer, ptr noalias %tensor, i64 %first, i64 %count, i64 %channels, i64 %taps)
  nounwind "min-legal-vector-width"="512" {{
entry:
%size = mul i64 %channels, %taps
%within = urem i64 %first, %size
%first_start = sub i64 %first, %within
%first_channel = udiv i64 %within, %taps
%first_tap = urem i64 %within, %taps
br label %each
each:
%done = phi i64 [0, %entry], [%next_done, %moved]
%start = phi i64 [%first_start, %entry], [%next_start, %moved]
%channel = phi i64 [%first_channel, %entry], [%next_channel, %moved]
%tap = phi i64 [%first_tap, %entry], [%next_tap, %moved]
%tap_start = mul i64 %tap, %channels
%in_tap = add i64 %tap_start, %channel
%entry_number = add i64 %start, %in_tap
%stored = getelementptr i{bits}, ptr %tensor, i64 %entry_number
%buffered = getelementptr i{bits}, ptr %buffer, i64 %done
%after_many = add i64 %done, {_LANES * taps}
%channel_after_many = add i64 %channel, {_LANES}
%lane = and i64 %channel, {_LANES - 1}
%misfit = or i64 %lane, %tap
%is_aligned = icmp eq i64 %misfit, {0 if taps else -1}
%has_room = icmp ule i64 %after_many, %count
%has_channels = icmp ule i64 %channel_after_many, %channels
%fits = and i1 %has_room, %has_channels
%takes_many = and i1 %is_aligned, %fits
br i1 %takes_many, label %many, label %one
many:
{_channels(bits, taps, is_out) if taps else ""}
br label %moved
one:
%value = load i{bits}, ptr {source}
store i{bits} %value, ptr {target}
%after_one = add i64 %done, 1
%following = add i64 %tap, 1
%ends_channel = icmp eq i64 %following, %taps
%tap_after_one = select i1 %ends_channel, i64 0, i64 %following
%carry = zext i1 %ends_channel to i64
%channel_after_one = add i64 %channel, %carry
br label %moved
moved:
%next_done = phi i64 [%after_many, %many], [%after_one, %one]
%next_tap = phi i64 [0, %many], [%tap_after_one, %one]
%reached = phi i64 [%channel_after_many, %many], [%channel_after_one, %one]
%wraps = icmp eq i64 %reached, %channels
%next_channel = select i1 %wraps, i64 0, i64 %reached
%passed = select i1 %wraps, i64 %size, i64 0
%next_start = add i64 %start, %passed
%more = icmp ult i64 %next_done, %count
br i1 %more, label %each, label %finish
finish:
ret void
}}
"""

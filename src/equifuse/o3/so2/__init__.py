"""An edge's frame, in which only the rotations about the edge and the reflections through it remain."""

from equifuse.o3.so2.convolution import SO2Convolution
from equifuse.o3.so2.frame import Frame, FrameFeatures, Order, orders_of
from equifuse.o3.so2.gated import SO2GatedConvolution

__all__ = ["Frame", "FrameFeatures", "Order", "SO2Convolution", "SO2GatedConvolution", "orders_of"]

"""The executor that runs calls in this process, through the C interface of libattnd."""

"""Each way of running a dense pair, and what it makes of the hardware."""

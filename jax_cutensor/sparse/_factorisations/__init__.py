"""The factorisations of a tensor with legs, which work sector by sector."""

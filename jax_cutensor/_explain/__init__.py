"""The reports of `explain`, on a contraction and on a program."""

"""Reads as one small operator any piece of program that acts like one."""

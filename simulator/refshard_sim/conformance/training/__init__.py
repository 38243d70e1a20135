"""The parts of the area `training`: the program that ranks run, its records, their verdict, and reproducers."""

"""What stock ops give for planned steps, and whether a kernel agrees with them."""

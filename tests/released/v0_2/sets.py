"""The Python sources that the config file names."""

squares = [number**2 for number in range(12)]


def is_odd(number):
    return number % 2 == 1

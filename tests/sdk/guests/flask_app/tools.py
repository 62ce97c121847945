def divide(dividend, divisor):
    return dividend / divisor

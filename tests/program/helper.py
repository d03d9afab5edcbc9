def loss(x):
    return (x - 3) ** 2

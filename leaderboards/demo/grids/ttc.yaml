# aa through this random defense would take hours on a CPU.
suite: demo
defense: ttc
attack: [pgd20, cw]
n: 500

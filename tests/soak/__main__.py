import argparse

from tests.soak.storm import soak

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run daemons and workers under random faults.")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    print(f"soaking for {arguments.seconds:.0f} s with seed {arguments.seed}", flush=True)
    for name, value in soak(arguments.seconds, arguments.seed).items():
        print(f"{name:>22}: {value}")
    print("no wrong byte, no hung future, no leak, and nothing crossed between tenants")

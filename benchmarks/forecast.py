"""How near `forecast` comes on past months of seeded fleets, beside a straight line, and how often its range holds."""

from tests.support.daily_spend import HABITS, backtest, daily_spend

FLEETS, SEED = 200, 2027


def main() -> None:
    print("| fleets | forecasts | error | a straight line's | the range held | its width |\n| --- |" + " ---: |" * 5)
    for name, habits in HABITS.items():
        spent = daily_spend(habits, FLEETS, SEED)
        for label, score in ((name, backtest(spent)), ("  in their first month", backtest(spent, [1]))):
            figures = f"{score.error:.1%} | {score.line_error:.1%} | {score.held:.0%} | {score.width:.0%}"
            print(f"| {label} | {score.forecasts:,} | {figures} |")


if __name__ == "__main__":
    main()

from hypothesis import given
from hypothesis import strategies as st

from wasmllm.config.runtime import RuntimeConfig
from wasmllm.ledger import Account, Charge, Ledgers


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 70))))
def test_accounts_hold_the_sum_of_their_charges_and_a_refusal_changes_nothing(resizes):
    tenant = Account(100)
    guests = [Account(60, within=tenant), Account(60, within=tenant)]
    charges, sizes = [Charge(guests[index % 2]) for index in range(4)], [0] * 4
    for index, size in resizes:
        wanted = [size if i == index else held for i, held in enumerate(sizes)]
        try:
            charges[index].resize(size)
            sizes = wanted
        except OverflowError:
            assert sum(wanted) > 100 or sum(wanted[index % 2 :: 2]) > 60
        assert [guest.held for guest in guests] == [sum(sizes[::2]), sum(sizes[1::2])]
        assert tenant.held == sum(sizes) <= 100
        assert max(guest.held for guest in guests) <= 60
    charges[0].close()
    del charges
    assert tenant.held == 0


def test_a_tenant_without_a_table_has_one_ledger_while_it_is_in_use():
    ledgers = Ledgers(RuntimeConfig())
    ledger = ledgers["passing"]
    ledger.memory.add(1)
    assert ledgers["passing"] is ledger is not ledgers["another"]
    del ledger
    assert ledgers["passing"].memory.held == 0

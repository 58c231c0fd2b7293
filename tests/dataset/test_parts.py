from rollcage.dataset.parts import has_position


class Counting:
    def state_dict(self, as_text=False):
        return {}

    def load_state_dict(self, state):
        pass


class Told(Counting):
    def state_dict(self, samples_yielded):
        return {"position": samples_yielded}


def test_a_dataset_that_has_to_be_told_its_position_has_none():
    assert has_position(Counting()) and not has_position(Told())

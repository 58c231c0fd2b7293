"""A process that pickles one of its own methods, as a loader under spawn does with such a collate_fn."""

import multiprocessing
import multiprocessing.context
import pickle

import torch  # noqa: F401


class Trainer(multiprocessing.get_context("fork").Process):
    def collate(self, samples):
        return samples

    def run(self):
        multiprocessing.context.set_spawning_popen(object())
        print("pickled", bool(pickle.dumps(self.collate)))


(trainer := Trainer()).start()
trainer.join()

import keras
import numpy as np

x = np.ones((2, 100))
model = keras.Sequential([keras.Input((100,)), keras.layers.Dense(100)])
model.compile("adam", "mse")
model.fit(
    x,
    x,
    batch_size=1,
    epochs=3,
    verbose=0,
    callbacks=[
        keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: print("step", int(model.optimizer.iterations))
        ),
        keras.callbacks.BackupAndRestore("out/backup"),
        keras.callbacks.ModelCheckpoint("out/checkpoints/epoch_{epoch}.keras"),
        keras.callbacks.CSVLogger("out/training.csv", append=True),
    ],
)
model.save("out/model.keras")

/* Keeps dossiers in the state directory, as FINGERPRINT.profile and FINGERPRINT.pins. There is one Dossier
 * for each fingerprint in use, and it lasts until its changes are on disk. */
#pragma once

#include "daemon/model/model_state.h"

/* Before any other call. With "", nothing is kept. */
void dossiers_keep_in(const char *directory);

/* On a worker, for a new dossier. A damaged file is set aside, and a line says so. */
void dossier_load(Dossier *dossier);

/* Takes a loaded dossier, and returns a reference to the one in use for its fingerprint. */
Dossier *dossier_adopt(Dossier *loaded);
void dossier_unref(Dossier *dossier);

/* Starts to write what has changed. */
void dossier_save(Dossier *dossier);
void dossiers_save_all(void);

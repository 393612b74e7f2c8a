// The part of dsh's loader that has a true answer here: it lists the rows and imports pinned code, and changes nothing.
import { pluginRows } from '../loading/rows.js'
import { loaderEntries } from '../loading/values.js'
import { canImport, importRow, packageName } from '../modules/imports.js'

export const readOnlyLoader = {
  entries: () => loaderEntries(),
  await: async () => {},
  locate: (/** @type {any} */ fiber) => fiber?.entry?.id,
  unwrapExports: (/** @type {any} */ exports) => exports?.default ?? exports,
  /** @param {string} specifier */
  import(specifier) {
    const bundles = pluginRows.flatMap(row => row.bundle ?? [])
    return importRow(
      specifier,
      bundles.find(({ root }) => canImport(root, packageName(specifier))) ?? bundles[0],
    )
  },
}

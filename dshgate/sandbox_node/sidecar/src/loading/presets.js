// Some packages keep their tools in an agent preset, which a dsh user picks for a session.
import { globSync } from 'node:fs'
import path from 'node:path'
import { packageName } from '../modules/imports.js'

/** @typedef {import('./rows.js').Row} Row */

/**
 * The package's own rows in its topmost preset. The others are dsh's persona, tools and loop, which are the host's here.
 * @param {import('../modules/imports.js').Package} bundle
 * @param {(file: string) => any[]} readRows
 * @returns {Row[]}
 */
export function presetRowsOf(bundle, readRows) {
  const [preset] = globSync('{,*/,*/*/}agent.cordis.yml', { cwd: bundle.root })
    .filter(file => !file.startsWith('node_modules/'))
    .sort((a, b) => a.split('/').length - b.split('/').length || (a < b ? -1 : 1))
  if (!preset) return []
  return readRows(path.join(bundle.root, preset)).flatMap(row => {
    const [name] = String(row.name).split('?')
    const isRelative = name.startsWith('.')
    if (!isRelative && packageName(name) !== bundle.name) return []
    const own = isRelative ? `./${path.join(path.dirname(preset), name)}` : name
    return { ...row, id: row.id ?? own, name: own, bundle, preset }
  })
}

// Packages that are skills and no code: a SKILL.md at the root, or one in each folder of skills/.
import { globSync } from 'node:fs'
import path from 'node:path'
import { pluginContext } from '../framework.js'
import { readText } from '../modules/imports.js'
import { shared } from '../modules/shared.js'

const FRONT_MATTER = /^---\n(.*?)\n---[ \t]*(?:\n|$)/s

/**
 * @param {string} file
 * @param {string} fallbackName
 */
function readSkill(file, fallbackName) {
  const text = readText(file).replaceAll('\r\n', '\n')
  const [header = '', fields = ''] = text.match(FRONT_MATTER) ?? []
  const { name, description } = shared('js-yaml').load(fields, { filename: 'SKILL.md' }) ?? {}
  // A name in another script cannot be a skill's name in dsh, so the registry falls back to `id`.
  return {
    name,
    id: fallbackName,
    description: String(description ?? ''),
    content: text.slice(header.length).trim(),
  }
}

/**
 * @param {import('../modules/imports.js').Package} source
 * @returns {Promise<boolean>} whether it has any
 */
export async function loadSkillFiles({ name, root }) {
  const skills = globSync(['SKILL.md', 'skills/*/SKILL.md'], { cwd: root })
    .sort()
    .map(file => readSkill(path.join(root, file), file.split('/')[1] ?? name))
  if (skills.length)
    await pluginContext.inject(['skills'], ctx =>
      skills.forEach(skill => ctx.skills.register(/** @type {any} */ (skill))),
    )
  return skills.length > 0
}
